// Package config reads cotenant.yaml. A Config that Load returns is whole and valid, and is never
// changed afterwards. Only this package sees viper.
package config

import (
	"path/filepath"
	"strings"
	"time"

	"cotenant/agent/config/site"
	"cotenant/agent/internal/policy"
	"cotenant/agent/share"
)

// Size is a number of bytes, written with a unit.
type Size uint64

// Config is every setting. etc/cotenant.yaml explains them.
type Config struct {
	site.Settings `mapstructure:",squash"`

	Mode           share.Mode    `mapstructure:"mode"`
	StateDir       string        `mapstructure:"state_dir"`
	DriverRoot     string        `mapstructure:"driver_root"`
	LogLevel       string        `mapstructure:"log_level"`
	SampleInterval time.Duration `mapstructure:"sample_interval"`
	Publish        bool          `mapstructure:"publish"`
	DrainOnLostGPU bool          `mapstructure:"drain_on_lost_gpu"`
	JobSummary     bool          `mapstructure:"job_summary"`

	Memory     Memory      `mapstructure:"memory"`
	CPU        CPU         `mapstructure:"cpu"`
	MPS        MPS         `mapstructure:"mps"`
	Timeslice  Timeslice   `mapstructure:"timeslice"`
	MIG        MIG         `mapstructure:"mig"`
	Interposer Interposer  `mapstructure:"interposer"`
	Guests     Guests      `mapstructure:"guests"`
	Pack       Pack        `mapstructure:"pack"`
	Idle       Idle        `mapstructure:"idle"`
	Live       Live        `mapstructure:"live"`
	GPUs       []GPU       `mapstructure:"gpus"`
	Policies   policy.List `mapstructure:"policies"`

	History `mapstructure:",squash"`
}

// The values of memory.watchdog.
const (
	WatchdogKill = "kill"
	WatchdogWarn = "warn"
)

// Memory is how GPU memory is divided and watched.
type Memory struct {
	ContextReserve Size          `mapstructure:"context_reserve"`
	Watchdog       string        `mapstructure:"watchdog"`
	WatchdogGrace  time.Duration `mapstructure:"watchdog_grace"`
	MaxGrowths     int           `mapstructure:"max_growths"`
	GrowthWarmUp   time.Duration `mapstructure:"growth_warm_up"`

	ContextReserveGiven bool `mapstructure:"-"` // by the file, so that it holds for every kind of GPU
}

// MPS is how NVIDIA's Multi-Process Service is run.
type MPS struct {
	Control            string `mapstructure:"control"`
	MultiUser          bool   `mapstructure:"multi_user"`
	AcceptSharedFaults bool   `mapstructure:"accept_shared_faults"`
	OneUserPerNode     bool   `mapstructure:"one_user_per_node"`
}

// IsSafe tells whether `mode: auto` may choose MPS: the admin accepts shared faults, and users need not take turns.
func (m MPS) IsSafe() bool { return m.AcceptSharedFaults && (m.MultiUser || m.OneUserPerNode) }

// Timeslice tunes the token scheduler.
type Timeslice struct {
	MaxQuota   time.Duration `mapstructure:"max_quota"`
	SwitchCost time.Duration `mapstructure:"switch_cost"`
}

// MIG is how instances are placed, and what happens when there is no room for one.
type MIG struct {
	BatchWait   time.Duration `mapstructure:"batch_wait"`
	SrunWait    time.Duration `mapstructure:"srun_wait"`
	KeepIdle    time.Duration `mapstructure:"keep_idle"`
	LastResort  bool          `mapstructure:"last_resort"`
	DenyMonitor bool          `mapstructure:"deny_monitor"`

	// Patience has no effect, since room is kept for a job from the start of its wait.
	Patience time.Duration `mapstructure:"patience"`
}

// Interposer is which jobs get the preloaded library.
type Interposer struct {
	Enabled       bool     `mapstructure:"enabled"`
	Library       string   `mapstructure:"library"`
	OffPartitions []string `mapstructure:"off_partitions"`
	JobMayDisable bool     `mapstructure:"job_may_disable"`
	MIG           bool     `mapstructure:"mig"`
	WholeGPUs     bool     `mapstructure:"whole_gpus"`
}

// Live is how often running jobs' figures go to slurmctld, for login nodes.
type Live struct {
	Interval         time.Duration `mapstructure:"interval"`
	UpdatesPerMinute int           `mapstructure:"updates_per_minute"` // for the whole node; 0 for none
	// ClusterUpdatesPerMinute is divided evenly among the nodes that have GPUs.
	ClusterUpdatesPerMinute int `mapstructure:"cluster_updates_per_minute"`
}

// GPU overrides settings for the GPUs that Match names.
type GPU struct {
	Match          string     `mapstructure:"match"`
	Mode           share.Mode `mapstructure:"mode"`
	ObserveOnly    *bool      `mapstructure:"observe_only"`
	ContextReserve *Size      `mapstructure:"context_reserve"`
}

// A context takes 516 to 748 MiB on an H100, by PyTorch's messages in public logs.
const (
	defaultContextReserve = Size(512 * share.MiB)
	hopperContextReserve  = Size(768 * share.MiB)
)

// Defaults are the settings with no file.
func Defaults() Config {
	return Config{
		Settings:       site.Defaults(),
		Mode:           share.Auto,
		StateDir:       "/var/lib/cotenant",
		DriverRoot:     "/",
		LogLevel:       "info",
		SampleInterval: time.Second,
		DrainOnLostGPU: true,
		Publish:        true,
		Memory: Memory{
			ContextReserve: defaultContextReserve, Watchdog: WatchdogKill, WatchdogGrace: 2 * time.Second, MaxGrowths: 3,
			GrowthWarmUp: 2 * time.Minute,
		},
		CPU:        cpuDefaults(),
		MPS:        MPS{Control: "nvidia-cuda-mps-control"},
		Timeslice:  Timeslice{SwitchCost: 100 * time.Microsecond},
		MIG:        MIG{BatchWait: 5 * time.Second, SrunWait: 30 * time.Second, Patience: 5 * time.Minute},
		Interposer: Interposer{Enabled: true, MIG: true},
		Guests:     guestDefaults(),
		Pack:       packDefaults(),
		Live:       Live{Interval: 5 * time.Minute, UpdatesPerMinute: 2, ClusterUpdatesPerMinute: 600},
		History:    historyDefaults(),
	}
}

// ForCapability returns the settings for GPUs whose compute capability has this major number. Call ForGPU after it.
func (c Config) ForCapability(major int) Config {
	const hopper = 9
	if major >= hopper && !c.Memory.ContextReserveGiven && c.Memory.ContextReserve == defaultContextReserve {
		c.Memory.ContextReserve = hopperContextReserve
	}
	return c
}

// ForGPU returns the settings for one GPU. Later entries of gpus win over earlier ones.
func (c Config) ForGPU(uuid, deviceFile, slurmType string) Config {
	for _, gpu := range c.GPUs {
		if !gpu.matches(uuid, deviceFile, filepath.Base(deviceFile), slurmType) {
			continue
		}
		if gpu.Mode != "" {
			c.Mode = gpu.Mode
		}
		if gpu.ObserveOnly != nil {
			c.ObserveOnly = *gpu.ObserveOnly
		}
		if gpu.ContextReserve != nil {
			c.Memory.ContextReserve = *gpu.ContextReserve
		}
	}
	return c
}

func (g GPU) matches(names ...string) bool {
	for _, name := range names {
		if strings.EqualFold(g.Match, name) {
			return true
		}
	}
	return false
}

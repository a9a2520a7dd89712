// Package agent wires the node daemon together. Stopping it leaves running jobs as they are.
package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/sirupsen/logrus"

	"cotenant/agent/api"
	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/cpu"
	"cotenant/agent/gpu"
	"cotenant/agent/node"
	"cotenant/agent/slurm"
)

const maxThreads = 4

// Run serves the node until ctx ends. An empty name is this host's name in Slurm.
func Run(ctx context.Context, configPath, name string, log *logrus.Logger) error {
	reload := make(chan os.Signal, 1)
	signal.Notify(reload, syscall.SIGHUP)
	defer signal.Stop(reload)
	syscall.Umask(0o022) // Jobs' users must be able to pass through our folders.

	// On a node of many cores, Go's default would spend more on idle threads and their caches than on the work.
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), maxThreads))

	cfg, err := config.Load(configPath)
	if err != nil {
		return err
	}
	parts := node.Parts{Name: name, Slurm: slurm.Client{BinDir: cfg.SlurmBinDir}.WithConsole(ctx), Log: log}
	if parts.Name == "" {
		if parts.Name, err = parts.Slurm.NodeName(ctx); err != nil {
			return err
		}
	}
	cfg = apply(cfg, parts.Name, log)

	lock, err := lockRunDir(cfg.RunDir)
	if err != nil {
		return err
	}
	defer lock.Close()
	if parts.Topology, err = cpu.ReadTopology("/sys"); err != nil {
		log.WithError(err).Warn("the machine's cores are unknown, so jobs keep Slurm's own binding, and no cores are lent")
		parts.Topology = nil
	}
	if parts.Driver, err = gpu.Open(""); err != nil {
		return err
	}
	for _, problem := range parts.Driver.Unreadable {
		log.Error(problem)
	}
	if parts.Store, err = openStore(cfg, log); err != nil {
		return err
	}
	defer parts.Store.Close()
	n, err := node.New(ctx, cfg, parts)
	if err != nil {
		return err
	}
	listener, err := api.Listen(api.Socket(cfg.RunDir))
	if err != nil {
		return err
	}

	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { n.Run(ctx) })
	running.Go(func() { api.Serve(ctx, listener, n.Handle) })
	_, _ = daemon.SdNotify(false, daemon.SdNotifyReady) // There may be no systemd.
	log.WithField("node", parts.Name).Info("ready")
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-reload:
			next, err := config.Load(configPath)
			if err != nil {
				log.WithError(err).Error("the new settings are not valid, so the old ones stay")
				continue
			}
			cfg = keepFixed(cfg, apply(next, parts.Name, log), log)
			n.Reload(cfg)
			log.Info("settings reloaded")
		}
	}
}

func apply(cfg config.Config, node string, log *logrus.Logger) config.Config {
	if level, err := logrus.ParseLevel(cfg.LogLevel); err == nil {
		log.SetLevel(level)
	}
	for _, path := range []*string{&cfg.RunDir, &cfg.StateDir, &cfg.DriverRoot} {
		*path = site.ForNode(*path, node)
	}
	return cfg
}

// keepFixed keeps the settings that only a restart can change, and says so.
func keepFixed(old, next config.Config, log *logrus.Logger) config.Config {
	keep(log, "run_dir", old.RunDir, &next.RunDir)
	keep(log, "state_dir", old.StateDir, &next.StateDir)
	keep(log, "driver_root", old.DriverRoot, &next.DriverRoot)
	keep(log, "slurm_bin_dir", old.SlurmBinDir, &next.SlurmBinDir)
	keep(log, "timeslice.max_quota", old.Timeslice.MaxQuota, &next.Timeslice.MaxQuota)
	keep(log, "mig.keep_idle", old.MIG.KeepIdle, &next.MIG.KeepIdle)
	keep(log, "mig.last_resort", old.MIG.LastResort, &next.MIG.LastResort)
	keep(log, "mig.deny_monitor", old.MIG.DenyMonitor, &next.MIG.DenyMonitor)
	return next
}

func keep[T comparable](log *logrus.Logger, key string, old T, next *T) {
	if old != *next {
		log.Warnf("%s stays %v until cotenantd is restarted", key, old)
		*next = old
	}
}

func lockRunDir(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, fmt.Errorf("create run_dir (cotenantd runs as slurmd's user, normally root): %w", err)
	}
	lock, err := os.OpenFile(filepath.Join(dir, "agent.lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	// Unlike flock, this lock is not kept by a child that a killed agent had just forked.
	if err := syscall.FcntlFlock(lock.Fd(), syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK}); err != nil {
		return nil, errors.Join(fmt.Errorf("another cotenantd is using %s: stop it first", dir), lock.Close())
	}
	return lock, nil
}

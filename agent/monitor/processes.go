package monitor

import (
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v3/process"

	"cotenant/agent/cgroup"
	"cotenant/agent/jobdir"
	"cotenant/agent/proc"
)

// CgroupRoot is where the cgroup tree is mounted.
const CgroupRoot = "/sys/fs/cgroup"

// Census finds steps' processes. It serves for one moment: make a new one each time.
type Census struct {
	Stats *proc.Reader // may be nil

	children map[int][]int // read only if some step has no cgroup
}

// Members lists a step's processes, without its slurmstepd.
func (c *Census) Members(step jobdir.Step) []int { return c.members(locate(step)) }

// located is a step with its cgroup worked out.
type located struct {
	jobdir.Step
	dirs   []string // its cgroup and those below it; nil if it has none
	v2Job  string
	memory string // the folder of its memory cgroup, if it may have one
}

func locate(step jobdir.Step) located {
	at := located{Step: step, memory: memoryCgroup(step.Cgroups)}
	if found, ok := FindCgroup(step.Cgroups); ok {
		dir := filepath.Join(CgroupRoot, found.Step)
		at.dirs = cgroup.Tree(dir)
		if at.dirs == nil { // it has just ended
			at.dirs = []string{dir}
		}
		if found.V2 {
			at.v2Job = filepath.Join(CgroupRoot, found.Job())
		}
	}
	return at
}

func (c *Census) members(step located) []int {
	if step.dirs != nil {
		var pids []int
		for _, dir := range step.dirs {
			pids = append(pids, cgroup.List(dir, cgroup.Procs)...)
		}
		return slices.DeleteFunc(pids, func(pid int) bool { return pid == step.Daemon })
	}
	if c.children == nil {
		c.children = readChildren()
	}
	pids := slices.Clone(c.children[step.Daemon])
	for i := 0; i < len(pids) && i < maxProcesses; i++ {
		pids = append(pids, c.children[pids[i]]...)
	}
	return pids
}

// maxProcesses ends a walk that pid reuse has turned into a circle.
const maxProcesses = 1 << 16

func readChildren() map[int][]int {
	children := map[int][]int{}
	all, _ := process.Pids()
	for _, pid := range all {
		if stat, alive := proc.ReadStat(int(pid)); alive {
			children[stat.Parent] = append(children[stat.Parent], int(pid))
		}
	}
	return children
}

// Host is a job's use of the host since its last reading.
type Host struct {
	PIDs  []int
	Known bool // a step of the job has been seen, so no PIDs means no processes
	Cores float64
	RSS   uint64 // resident memory, in which pages that a step's processes share count once

	V2Cgroup      string // the job's folder, on cgroup v2
	UnknownLayout bool   // Slurm keeps a cgroup that FindCgroup cannot read
}

// HostMeter follows one job's processes. The zero value is for a job that has not started a step.
type HostMeter struct {
	known bool
	read  time.Time
	steps []meteredStep
}

type meteredStep struct {
	located
	seconds float64 // the CPU time used so far
	reads   int
	pss     *pssMeter
}

// Read measures the job's steps.
func (m *HostMeter) Read(census *Census, steps []jobdir.Step, now time.Time) Host {
	var host Host
	metered := make([]meteredStep, len(steps))
	for i, step := range steps {
		earlier := m.lastRead(step)
		// Reaped children are included, so that processes shorter than a sample still count.
		daemon, _ := census.Stats.Stat(step.Daemon)
		seconds := daemon.ReapedSeconds
		members := census.members(earlier.located)
		var resident residentSets
		for _, pid := range members {
			stat, _ := census.Stats.Stat(pid)
			resident.add(stat.RSS)
			seconds += stat.Seconds + stat.ReapedSeconds
		}
		host.PIDs = append(host.PIDs, members...)
		host.RSS += earlier.memoryOf(members, resident, now)
		host.Cores += max(seconds-earlier.seconds, 0) / now.Sub(m.read).Seconds()
		if earlier.v2Job != "" {
			host.V2Cgroup = earlier.v2Job
		} else if earlier.dirs == nil && strings.Contains(step.Cgroups, "slurmstepd.scope") {
			host.UnknownLayout = true
		}
		metered[i] = meteredStep{located: earlier.located, seconds: seconds, reads: earlier.reads + 1, pss: earlier.pss}
		m.known = true
	}
	m.steps, m.read, host.Known = metered, now, m.known
	return host
}

// Slurm makes a step's note and cgroups as it starts, so after the first reads they are seldom looked for.
const firstReads, laterEvery = 10, 10

// lastRead finds a step as it was last read.
func (m *HostMeter) lastRead(step jobdir.Step) meteredStep {
	var earlier meteredStep
	if at := slices.IndexFunc(m.steps, func(known meteredStep) bool { return known.Daemon == step.Daemon }); at >= 0 {
		earlier = m.steps[at]
	}
	if earlier.Step != step || earlier.reads < firstReads || earlier.reads%laterEvery == 0 {
		earlier.located = locate(step)
	}
	return earlier
}

package cosched

import (
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

func decide(s snapshot, job slurm.Queued) (d decision) {
	s.now, s.jobs = epoch, append(s.jobs, job)
	catalog := catalogOf(ranAs("heavy", 0.95))
	plan(defaultPolicy(), catalog, s, []slurm.Queued{job}, map[string]string{job.DisplayID: ""}, func(made decision) bool { d = made; return true })
	return d
}

func TestSteeringLeavesWholeGPUJobsTheirRoom(t *testing.T) {
	nodes := []slurm.Node{nodeOf("a", 2), nodeOf("b", 2)}
	running := queued(1, "heavy", "a")
	whole := queued(2, "whole", "")
	whole.Shards, whole.GPUs = 0, 2
	known, unknown := queued(3, "heavy", ""), queued(3, "new", "")
	unknown.UID = 8
	for name, c := range map[string]struct {
		snapshot
		job  slurm.Queued
		want string
	}{
		"nobody wants a node":     {snapshot{nodes: nodes, jobs: []slurm.Queued{running}}, known, "b"},
		"a pending job does":      {snapshot{nodes: nodes, jobs: []slurm.Queued{running, whole}}, known, "a"},
		"a usual job does":        {snapshot{nodes: nodes, jobs: []slurm.Queued{running}, usualSizes: []wholeSize{{2, "a"}}}, known, "a"},
		"of another type":         {snapshot{nodes: nodes, jobs: []slurm.Queued{running}, usualSizes: []wholeSize{{2, "b"}}}, known, "b"},
		"one GPU is left on a":    {snapshot{nodes: nodes, jobs: []slurm.Queued{running}, usualSizes: []wholeSize{{1, ""}}}, known, "b"},
		"no gain is known":        {snapshot{nodes: nodes, jobs: []slurm.Queued{running}}, unknown, "a"},
		"there is no other room":  {snapshot{nodes: nodes[1:], jobs: []slurm.Queued{whole}}, known, "b"},
		"a steering to it failed": {snapshot{nodes: nodes, jobs: []slurm.Queued{running}, avoided: map[string]time.Time{"b": epoch.Add(1)}}, known, "a"},
	} {
		if got := decide(c.snapshot, c.job).node; got != c.want {
			t.Errorf("%s: %q", name, got)
		}
	}
	nodes[1].SetAside = true
	if got := decide(snapshot{nodes: nodes, jobs: []slurm.Queued{running}}, known).node; got != "a" {
		t.Errorf("with b reserved: %q", got)
	}
}

func TestTheSocketWithMoreFreeCoresDecides(t *testing.T) {
	for name, c := range map[string]struct {
		published   string // the running job's CPUs
		otherCPUs   int
		runningOnto int
		want        int
	}{
		"its cores are on the first socket":   {"0-3", 0, 0, 1},
		"they are far from its GPU":           {"16-19", 0, 0, 0},
		"a job with no GPU has taken more":    {"16-19", 6, 1, 1},
		"the node has not published them yet": {"", 0, -1, 1},
	} {
		node := nodeOf("a", 2)
		node.CPUs, node.Threads, node.IDsPerCore, node.Sockets, node.CoresPerSocket, node.FreeCPUs = 32, 2, 2, 2, 8, 28-c.otherCPUs
		node.Offer.GPUs[0].Cores, node.Offer.GPUs[1].Cores = "0-7", "8-15"
		if c.runningOnto >= 0 {
			node.Offer.GPUs[c.runningOnto].Jobs = []share.Placed{{JobID: 1, Share: 0.5, Mode: share.Timeslice, CPUs: c.published}}
		}
		if got := decide(snapshot{nodes: []slurm.Node{node}, jobs: []slurm.Queued{queued(1, "heavy", "a")}}, queued(2, "heavy", "")).gpu; got != c.want {
			t.Errorf("%s: GPU %d", name, got)
		}
	}
}

// Package hook is what Slurm's prolog and epilog do on our behalf. It works with the agent down,
// never waits for one to come up, and never fails in a way that drains a node.
package hook

import (
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/config/site"
	"cotenant/agent/jobdir"
	"cotenant/agent/proc"
	"cotenant/agent/share"
)

// scriptTimeout bounds a prolog or epilog when the agent hangs. The agent carries on with the
// request regardless, and a share job's first step waits for the result.
const scriptTimeout = 5 * time.Second

// Script runs the prolog or the epilog, from the environment that slurmd built.
func Script(op api.Op, getenv func(string) string) error {
	id, err := strconv.ParseUint(getenv("SLURM_JOB_ID"), 10, 32)
	if err != nil {
		return errors.New("SLURM_JOB_ID is not set: this program is for Slurm's Prolog and Epilog")
	}
	request := api.Request{Op: op, JobID: uint32(id), Options: share.Options{
		Mode:       getenv("SPANK_COTENANT_MODE"),
		Limit:      getenv("SPANK_COTENANT_LIMIT"),
		Grow:       getenv("SPANK_COTENANT_GROW") != "",
		Interposer: getenv("SPANK_COTENANT_INTERPOSER"),
	}}
	if request.Restart, err = strconv.Atoi(getenv("SLURM_JOB_RESTART_COUNT")); err != nil {
		request.Restart = -1
	}
	runDir := site.ForNode(site.Load(site.Path()).RunDir, getenv("SLURMD_NODENAME"))
	dir := jobdir.For(runDir, request.JobID)

	ctx, cancel := context.WithTimeout(context.Background(), scriptTimeout)
	defer cancel()
	_, err = api.Call(ctx, api.Socket(runDir), request)
	if op == api.Prolog {
		defer noteExternStep(dir)
	}
	switch {
	case err == nil:
		return nil
	case op == api.Prolog: // the plugin notes steps here, by which the agent finds the job later
		return errors.Join(err, dir.Create(), dir.WriteOptions(request.Options))
	default: // a later run with this id must not find the old grant
		return errors.Join(err, jobdir.Ending{JobID: request.JobID, Restart: request.Restart}.Leave(runDir), dir.Remove())
	}
}

// noteExternStep is for PrologFlags=RunInJob. The extern step, which adopts ssh logins, then runs
// the prolog itself, so the plugin met it before the job had a folder.
func noteExternStep(dir jobdir.Dir) {
	cgroups, _ := os.ReadFile("/proc/self/cgroup")
	if !strings.Contains(string(cgroups), "/step_extern") {
		return
	}
	for pid := os.Getppid(); pid > 1; {
		if step := (jobdir.Step{Daemon: pid, Cgroups: string(cgroups)}); step.Alive() {
			_ = dir.NoteStep(step) // a job that we leave alone has no folder
			return
		}
		stat, _ := proc.ReadStat(pid)
		pid = stat.Parent
	}
}

// Package hook is what Slurm's prolog and epilog do on our behalf. It works with the agent down,
// never waits for one to come up, and never fails in a way that drains a node.
package hook

import (
	"context"
	"errors"
	"os"
	"reflect"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/config/site"
	"cotenant/agent/jobdir"
	"cotenant/agent/proc"
	"cotenant/agent/share"
)

// These bound a prolog or epilog when the agent hangs. The agent carries on with the request
// regardless, and a share job's first step waits for the result.
const (
	timeout = 5 * time.Second
	// briefTimeout is for a job that is none the worse if the agent acts late.
	briefTimeout = 500 * time.Millisecond
)

// guestVariable is the option as the submit filter saw it, whichever client sent the job.
const guestVariable = "SPANK__SLURM_SPANK_OPTION_cotenant_gpu_guest"

// Script runs the prolog or the epilog, from the environment that slurmd built.
func Script(op api.Op, getenv func(string) string) error {
	began := time.Now()
	id, err := strconv.ParseUint(getenv("SLURM_JOB_ID"), 10, 32)
	if err != nil {
		return errors.New("SLURM_JOB_ID is not set: this program is for Slurm's Prolog and Epilog")
	}
	request := api.Request{Op: op, JobID: uint32(id), Options: optionsFrom(getenv)}
	if request.Restart, err = strconv.Atoi(getenv("SLURM_JOB_RESTART_COUNT")); err != nil {
		request.Restart = -1
	}
	runDir := site.ForNode(site.Load(site.Path()).RunDir, getenv("SLURMD_NODENAME"))
	if op == api.Prolog {
		return prolog(runDir, request, getenv("SLURM_JOB_GPUS"), getenv(guestVariable) != "")
	}
	request.Time = began
	return epilog(runDir, request)
}

func prolog(runDir string, request api.Request, gpus string, isGuest bool) error {
	dir := jobdir.For(runDir, request.JobID)
	defer noteExternStep(dir)
	err := call(runDir, request, jobdir.PrologMustWait(runDir, gpus))
	if err == nil {
		return nil
	}
	// The plugin notes steps in the folder, by which the agent finds the job later.
	err = errors.Join(err, dir.Create(), dir.WriteOptions(request.Options))
	if isGuest {
		err = errors.Join(err, dir.MarkExpectedGuest())
	}
	return err
}

func epilog(runDir string, request api.Request) error {
	dir := jobdir.For(runDir, request.JobID)
	// The next job may need the MIG instance or the place at an MPS server that this one gives back.
	grant, granted := dir.ReadGrant()
	err := call(runDir, request, granted && grant.Mode != share.Whole && grant.Mode != share.Observed && grant.Mode != share.Guest)
	if err == nil {
		return nil
	}
	ending := jobdir.Ending{JobID: request.JobID, Restart: request.Restart, Time: request.Time}
	// A later run with this id must not find the old grant.
	return errors.Join(err, ending.Leave(runDir), dir.Remove())
}

func call(runDir string, request api.Request, mustWait bool) error {
	limit := briefTimeout
	if mustWait {
		limit = timeout
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	_, err := api.Call(ctx, api.Socket(runDir), request)
	return err
}

// optionsFrom reads the variables that spank/options.c sets, one for each field of the options.
func optionsFrom(getenv func(string) string) share.Options {
	var options share.Options
	for field, value := range reflect.ValueOf(&options).Elem().Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if text := getenv("SPANK_COTENANT_" + strings.ToUpper(key)); value.Kind() == reflect.Bool {
			value.SetBool(text != "")
		} else {
			value.SetString(text)
		}
	}
	options.Share = "" // the job's own has become its allocation
	return options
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

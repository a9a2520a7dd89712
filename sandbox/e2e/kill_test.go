package e2e

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"cotenant/sandbox/cluster"
)

// stepCalls are the system calls by which the agent takes a request, ends a program, or changes what outlives it.
const stepCalls = "accept4,waitid,kill,mkdirat,mknodat,renameat,renameat2,linkat,symlinkat,unlinkat,fchown,fchownat,fchmod,fchmodat,fallocate,ftruncate,fsync,fdatasync"

var (
	tracedCall = regexp.MustCompile(`(\w+)\((.*)\(DELAYED\)$`)
	tracedPath = regexp.MustCompile(`"[^"]*"|</[^>]*>`)
	ofThisJob  = regexp.MustCompile(`/[^"<>]*/nodes/\w+|(GPU|MIG)-[-0-9a-f]+|\d+`)
)

// killAtNewStep sends SIGKILL to the agent just after its first step that is not in tried, while strace holds that thread.
// A step is a call, its paths, and how often that has come up. The function that it returns ends the watch, and gives the step or "".
func (r *rig) killAtNewStep(tried map[string]bool) (stop func() string) {
	agent := r.PID(cluster.AgentName(r.NodeNames[0]))
	strace := exec.Command("strace", "--follow-forks", "--detach-on=execve", "--signal=none", "--successful-only", "--decode-fds=path",
		"--trace="+stepCalls, "--inject="+stepCalls+":delay_exit=20ms", fmt.Sprint("--attach=", agent))
	output, err := strace.StderrPipe()
	must(r.t, err)
	must(r.t, strace.Start())
	lines := bufio.NewScanner(output)
	if !lines.Scan() || !strings.Contains(lines.Text(), "attached") {
		r.t.Fatalf("strace: %s", lines.Text())
	}
	killedAt := make(chan string, 1)
	go func() {
		defer close(killedAt)
		times := map[string]int{}
		for lines.Scan() {
			call := tracedCall.FindStringSubmatch(lines.Text())
			if call == nil {
				continue
			}
			kind := call[1] + ofThisJob.ReplaceAllString(strings.Join(tracedPath.FindAllString(call[2], -1), ""), "*")
			times[kind]++
			if step := fmt.Sprint(kind, " #", times[kind]); !tried[step] {
				_, _ = syscall.Kill(agent, syscall.SIGKILL), strace.Process.Kill()
				killedAt <- step
				return
			}
		}
	}()
	return func() string {
		_ = strace.Process.Kill()
		step := <-killedAt
		_ = strace.Wait()
		return step
	}
}

// TestAgentKilledAtEveryStep is `make test-kills`. It runs jobs until one has no step at which an earlier one met a kill.
func TestAgentKilledAtEveryStep(t *testing.T) {
	if os.Getenv("COTENANT_KILLS") == "" {
		t.Skip("this is for make test-kills")
	}
	for _, mode := range everyMode {
		t.Run(mode, func(t *testing.T) {
			r := start(t, mixedNode, set("agent_wait=2m"), slurmConf("MinJobAge=3600")).as(alice)
			agent, jobs := cluster.AgentName(r.NodeNames[0]), r.RunDir(r.NodeNames[0])+"/jobs/"
			tried := map[string]bool{}
			for {
				stop := r.killAtNewStep(tried)
				job := r.submit("--gres=shard:2 --gpu-mode="+mode, "gpuload alloc=18G busy=20ms && ! srun gpuload alloc=21G")
				r.await("the kill, or the job's end", func() bool {
					ended := r.field(job, "State") == "COMPLETED"
					_, err := os.Stat(jobs + job)
					return r.PID(agent) == 0 || ended && os.IsNotExist(err) && r.mpsDaemon() == 0
				})
				step := stop()
				if step == "" {
					break
				}
				tried[step] = true
				t.Logf("job %s: %s", job, step)
				r.restartAgents()
				r.finish(job, "COMPLETED")
				r.wantNothingLeft()
				r.await("the MPS daemon's end", func() bool { return r.mpsDaemon() == 0 })
				if got := r.report(job).Allocations; len(got) != 1 || string(got[0].Mode) != mode {
					t.Errorf("job %s is recorded with %+v", job, got)
				}
			}
			t.Logf("killed at %d steps", len(tried))
			if len(tried) < 10 {
				t.Error("strace missed some")
			}
		})
	}
}

// TestAgentKilledAtEveryStepOfAGuest does the same for a guest, and an owner that comes later and takes its memory.
func TestAgentKilledAtEveryStepOfAGuest(t *testing.T) {
	if os.Getenv("COTENANT_KILLS") == "" {
		t.Skip("this is for make test-kills")
	}
	r := start(t, oneGPU, withGuests, set("agent_wait=2m", "guests.grace=1s"), slurmConf("MinJobAge=3600")).as(alice)
	agent, tried := cluster.AgentName(r.NodeNames[0]), map[string]bool{}
	for {
		stop := r.killAtNewStep(tried)
		killedOr := func(what string, done func() bool) {
			r.await("the kill, or "+what, func() bool { return r.PID(agent) == 0 || done() })
		}
		guest := r.submit("--gpu-guest=11G", guestScript)
		killedOr("the guest's start", func() bool { return strings.Contains(r.read(guest+".out"), "touch") })
		owner := r.submit("--gres=gpu:1", "gpuload alloc=78G busy=20ms")
		killedOr("the end of both runs", func() bool {
			left, _ := os.ReadDir(r.RunDir(r.NodeNames[0]) + "/jobs")
			return r.field(owner, "State") == "COMPLETED" && len(left) == 0
		})
		step := stop()
		if step != "" {
			tried[step] = true
			t.Logf("jobs %s and %s: %s", guest, owner, step)
			// In turn, the owner meets no agent, and one that is taking the guest up again.
			if len(tried)%2 == 0 {
				r.finish(owner, "COMPLETED")
			}
			r.restartAgents()
		}
		r.finish(owner, "COMPLETED")
		r.touch(guest + ".done")
		r.as(0).hurryGuests()
		r.want(r.finish(guest, "COMPLETED"), "busy-until")
		r.wantNothingLeft()
		if step == "" {
			break
		}
	}
	t.Logf("killed at %d steps", len(tried))
	if len(tried) < 10 {
		t.Error("strace missed some")
	}
}

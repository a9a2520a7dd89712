package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"cotenant/agent/share"
	"cotenant/agent/summary"
	"cotenant/sandbox/cluster"
)

func withSlurmdbd(nodes int) func(*cluster.Options) {
	return func(o *cluster.Options) { o.Accounting, o.Nodes = true, nodes }
}

// untilTouched is a job that says when it has started, and ends when told.
func untilTouched(name string) string {
	return fmt.Sprintf("touch %[1]s.started; until [ -e %[1]s ]; do sleep 0.05; done", name)
}

// comment is a field of a job's newest record.
func (r *rig) comment(job, field string) string {
	r.t.Helper()
	return r.sh("sacct -nPX -j %s -o %s", job, field)
}

func (r *rig) awaitParts(job, field string, count int) (runs []share.Run) {
	r.t.Helper()
	r.await(fmt.Sprintf("%d parts in the %s of job %s", count, field, job), func() bool {
		var err error
		runs, err = summary.Decode(r.comment(job, field))
		must(r.t, err)
		return len(runs) == count
	})
	return runs
}

func (r *rig) awaitAgentLog(node, phrase string) {
	r.t.Helper()
	r.await("the agent to log "+phrase, func() bool {
		log, _ := os.ReadFile(r.Log(cluster.AgentName(node)))
		return strings.Contains(string(log), phrase)
	})
}

func (r *rig) awaitEmptyOutbox() {
	r.t.Helper()
	r.await("an empty outbox", func() bool { return r.sh("cotenantd outbox export --node %s", r.NodeNames[0]) == "" })
}

// changeSetting replaces a line's text in cotenant.yaml, and has the agents read it.
func (r *rig) changeSetting(from, to string) {
	r.t.Helper()
	r.sh("sed -i 's/%s/%s/' %s", from, to, r.Path("etc", "cotenant.yaml"))
	for _, node := range r.NodeNames {
		must(r.t, syscall.Kill(r.PID(cluster.AgentName(node)), syscall.SIGHUP))
	}
}

func TestSummariesReachSlurmsAccounting(t *testing.T) {
	// Slurm cannot change a comment only if it is unchanged, so a job's live figures could overwrite the note below.
	r := start(t, withSlurmdbd(2), slurmConf("PrologFlags=Alloc"), set("live.updates_per_minute=0"))
	first := "--nodelist=" + r.NodeNames[0]
	// All run at once, as they would on a cluster.
	plain := r.submit("--gres=shard:2", "sleep 2")
	array := r.submit("--gres=shard:1 --array=0-2", "true")
	mixed := r.sh("sbatch --parsable --output=/dev/null --wrap=true --gres=shard:1 : --gres=shard:3 | tail -n 1")
	wide := r.submit("--gres=shard:1 --nodes=2", "srun true")
	noted := r.submit("--gres=shard:1", untilTouched("noted"))
	requeued := r.submit("--gres=shard:1 --requeue "+first, `[ -n "$SLURM_RESTART_COUNT" ] || { `+untilTouched("requeued")+"; }")
	cpuOnly := r.submit("", "true")
	r.awaitFiles("noted.started", "requeued.started")
	r.sh("scontrol update job %s AdminComment='ticket=7|a b'", noted)
	r.touch("noted")
	r.sh("scontrol requeue %s", requeued)
	r.await("the requeue", func() bool { return r.field(requeued, "State") == "PENDING" })
	r.sh("scontrol update job %s StartTime=now+2", requeued)

	t.Run("plain sacct shows it", func(t *testing.T) {
		r := r.in(t)
		run := r.awaitParts(plain, "AdminComment", 1)[0]
		r.want(r.sh("sacct -X -j %s -o AdminComment%%80", plain), "mode=timeslice share=25% busy=0% peak=0mib")
		if held := r.report(plain).Allocations[0]; run.Allocations[0].GPUUUID != held.GPUUUID || run.Allocations[0].GPUName != held.GPUName {
			t.Errorf("the summary has %+v, and the report %+v", run.Allocations[0], held)
		}
	})
	t.Run("each task and component has its own", func(t *testing.T) {
		r := r.in(t)
		for _, job := range []string{array + "_0", array + "_1", array + "_2", mixed + "+0", mixed + "+1"} {
			r.awaitParts(job, "AdminComment", 1)
		}
		for line := range strings.Lines(r.sh("sacct -nPX -j %s,%s -o JobIDRaw,AdminComment", array, mixed)) {
			rawID, comment, _ := strings.Cut(line, "|")
			if runs, _ := summary.Decode(comment); len(runs) != 1 || fmt.Sprint(runs[0].JobID) != rawID {
				t.Errorf("job %s has %s", rawID, comment)
			}
		}
	})
	t.Run("two nodes", func(t *testing.T) {
		runs := r.in(t).awaitParts(wide, "AdminComment", 2)
		if runs[0].Node == runs[1].Node || !slices.Equal(runs[1].Nodes, r.NodeNames) {
			t.Errorf("the parts are %+v", runs)
		}
	})
	t.Run("the site's text stays", func(t *testing.T) {
		r := r.in(t)
		r.awaitParts(noted, "AdminComment", 1)
		if comment := r.comment(noted, "AdminComment"); !strings.HasPrefix(comment, "ticket=7|a b cotenant1(") {
			t.Errorf("the comment is %s", comment)
		}
	})
	t.Run("a requeued job has both runs", func(t *testing.T) {
		runs := r.in(t).awaitParts(requeued, "AdminComment", 2)
		if runs[0].Restart+runs[1].Restart != 1 {
			t.Errorf("the parts are %+v", runs)
		}
	})
	t.Run("a job with no GPU is untouched", func(t *testing.T) {
		if comment := r.in(t).comment(cpuOnly, "State,AdminComment"); comment != "COMPLETED|" {
			t.Errorf("its record is %s", comment)
		}
	})
	t.Run("a user's job that ends before slurmdbd hears of its start", func(t *testing.T) {
		r := r.in(t)
		r.awaitParts(r.as(alice).submit("--gres=shard:1", "true"), "AdminComment", 1)
	})
	t.Run("a missing node is named", func(t *testing.T) {
		r := r.in(t)
		job := r.submit("--gres=shard:1 --nodes=2", "srun true; "+untilTouched("missing"))
		r.awaitFiles("missing.started")
		must(t, r.Kill(cluster.AgentName(r.NodeNames[1])))
		r.touch("missing")
		r.awaitParts(job, "AdminComment", 1)
		must(t, r.KillAgents()) // as on a login node
		var report struct {
			Missing []string `json:"missing_nodes"`
		}
		if r.decode(&report, "report", job); !slices.Equal(report.Missing, r.NodeNames[1:]) {
			t.Errorf("the report misses %v", report.Missing)
		}

		must(t, r.StartAgents(t.Context()))
		r.awaitParts(job, "AdminComment", 2)
	})
}

func TestSummariesSurviveOutages(t *testing.T) {
	r := start(t, withSlurmdbd(1))
	job := r.submit("--gres=shard:1", untilTouched("end"))
	r.awaitFiles("end.started")
	must(t, r.Kill("slurmdbd"))
	r.touch("end")
	r.finish(job, "COMPLETED")
	r.awaitAgentLog(r.NodeNames[0], "summaries wait in the outbox")

	must(t, r.KillAgents())
	must(t, r.StartSlurmdbd(t.Context()))
	must(t, r.StartAgents(t.Context()))
	r.awaitParts(job, "AdminComment", 1)
	r.awaitEmptyOutbox()

	// A restart of slurmctld puts its own copy of the field back. SIGHUP brings the next review forward.
	noted := r.submit("--gres=shard:1", untilTouched("noted"))
	r.awaitFiles("noted.started")
	r.sh("scontrol update job %s AdminComment=ticket=7", noted)
	r.touch("noted")
	r.awaitParts(noted, "AdminComment", 1)
	r.awaitEmptyOutbox()
	must(t, r.RestartSlurm(t.Context()))
	r.awaitParts(job, "AdminComment", 0)
	r.awaitParts(noted, "AdminComment", 0)
	must(t, syscall.Kill(r.PID(cluster.AgentName(r.NodeNames[0])), syscall.SIGHUP))
	r.awaitParts(job, "AdminComment", 1)
	r.awaitParts(noted, "AdminComment", 1)
	r.want(r.comment(noted, "AdminComment"), "ticket=7 cotenant1(")

	// With slurmctld down. The summary is held back until then.
	r.changeSetting("^run_dir", `accounting: {delivery: pull}\nrun_dir`)
	r.awaitAgentLog(r.NodeNames[0], "settings reloaded")
	job = r.submit("--gres=shard:1", "true")
	r.finish(job, "COMPLETED")
	r.await("the job's whole record", func() bool { // its end can reach slurmdbd before its start
		return r.comment(job, "State") == "COMPLETED" && r.comment(job, "AllocTRES") != "" && r.comment(job, "UID") == fmt.Sprint(os.Getuid())
	})
	must(t, r.Kill("slurmctld"))
	r.changeSetting("pull", "direct")
	r.awaitParts(job, "AdminComment", 1)
}

func TestOthersCommentIsLeftAndAnotherFieldPulled(t *testing.T) {
	r := start(t, withSlurmdbd(1), set("accounting.field=AdminComment"))
	node := r.NodeNames[0]
	const jobstats = "JS1:H4sIAAAA/+x=="
	job := r.submit("--gres=shard:1", untilTouched("end"))
	r.awaitFiles("end.started")
	r.sh("scontrol update job %s AdminComment=%s", job, jobstats)
	r.touch("end")
	r.awaitAgentLog(node, "set accounting.field")
	pull := fmt.Sprintf("set -o pipefail; cotenantd outbox export --node %s | cotenantd outbox deliver | cotenantd outbox ack --node %[1]s", node)
	r.refused(pull, "holds other text", "0 delivered")

	r.changeSetting("field: AdminComment", `field: SystemComment\n    delivery: pull`)
	r.want(r.sh("%s", pull), "1 delivered")
	r.want(r.sh("%s", pull), "0 delivered")
	r.awaitParts(job, "SystemComment", 1)
	if comment := r.comment(job, "AdminComment"); comment != jobstats {
		t.Errorf("AdminComment became %s", comment)
	}
	must(t, r.KillAgents())
	if len(r.report(job).Allocations) != 1 {
		t.Error("the report does not come from SystemComment")
	}
}

func TestOutboxEmptiesWithNoSlurmdbd(t *testing.T) {
	r := start(t)
	job := r.submit("--gres=shard:1", "true")
	r.finish(job, "COMPLETED")
	r.awaitEmptyOutbox()
	if len(r.report(job).Allocations) != 1 {
		t.Error("the node has no record of the job")
	}
}

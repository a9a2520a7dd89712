package e2e

import (
	"fmt"
	"math"
	"testing"

	"cotenant/cmd/totals"
)

// The agent only observes, as at a site that has not yet decided.
func TestASiteLearnsWhatItWouldGain(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, withAccounting, noCoscheduler, set("observe_only=true", "policies=[{partition: gpu, idle_warn: 2s, idle_cancel: 4s}]"))
	user := r.as(alice)
	job := user.submit("--gres=gpu:1", "srun true; srun gpuload alloc=3G wait=done")
	r.awaitAgentLog(r.NodeNames[0], "dry run: would_cancel")
	r.touch("done")
	r.finish(job, "COMPLETED")
	r.awaitParts(job, "AdminComment", 1)
	r.awaitEmptyOutbox()
	must(t, r.KillAgents())

	var summary totals.Summary
	user.decode(&summary, "summary")
	if idle := summary.Total.Idle; idle == nil || idle.WouldCancelRuns != 1 || idle.Hours <= 0 || *summary.InstalledGPUs != 2 || summary.ByQOS[0].Name != "normal" {
		t.Errorf("summary:\n%s", user.sh("cotenant summary"))
	}
	const columns = "-nP -o JobID,JobName,QOS,State,Start,Elapsed,GPUs,MemPeak,IdleAction"
	if said, err := r.try("sacct --json"); err != nil {
		t.Log("this Slurm was built without JSON:", said)
	} else if saved, live := r.sh("sacct -a --json | cotenant jobs --from - %s", columns), user.sh("cotenant jobs -S now-1hour %s 2>/dev/null", columns); saved != live {
		t.Errorf("from sacct --json: %s; from sacct: %s", saved, live)
	}

	// The job becomes one of 20 days with no summary, of whose two steps Slurm has its own figures.
	const day, memory, busy = 86400, 2001, 2002
	table := func(name string) string {
		return r.sh("sacctmgr -nP show cluster format=Cluster") + "_" + name + "_table"
	}
	changes := fmt.Sprintf(`set @t = unix_timestamp() - 25 * %[1]d;
		delete from tres_table where name in ("gpumem", "gpuutil");
		insert into tres_table (creation_time, id, type, name) values (1, %[2]d, "gres", "gpumem"), (1, %[3]d, "gres", "gpuutil");
		update %[4]s set admin_comment = null, time_submit = @t, time_eligible = @t, time_start = @t, time_end = @t + 20 * %[1]d;
		update %[5]s set time_start = @t, time_end = @t + %[1]d, tres_usage_in_tot = "%[2]d=1073741824,%[3]d=20" where id_step = 0;
		update %[5]s set time_start = @t + 19 * %[1]d, time_end = @t + 20 * %[1]d, tres_usage_in_tot = "%[2]d=32212254720,%[3]d=80" where id_step = 1;`,
		day, memory, busy, table("job"), table("step"))
	r.sh("mariadb --no-defaults --socket %s slurm_acct_db -e '%s'", r.Path("mariadb", "socket"), changes)
	must(t, r.Kill("slurmdbd"))
	r.sh("echo MaxQueryTimeRange=7-0 >> ../etc/slurmdbd.conf")
	must(t, r.StartSlurmdbd(t.Context()))
	r.want(user.sh("sacct -S now-30days 2>&1; true"), "Too wide")

	summary = totals.Summary{}
	user.decode(&summary, "summary", "--steps", "--gpu-memory=80G")
	// One day's use in all, and 30 GiB with its margin in half of a GPU.
	if total := summary.Total; total.Used == nil || math.Abs(*total.Used-24) > 0.01 || total.Freeable == nil || math.Abs(*total.Freeable-240) > 0.01 {
		t.Errorf("summary:\n%s", user.sh("cotenant summary --steps --gpu-memory=80G"))
	}
}

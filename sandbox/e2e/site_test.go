package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/emu/emutest"
)

// awaitNote waits until a running job's report says this.
func (r *rig) awaitNote(job, text string) {
	r.t.Helper()
	r.await("a note of job "+job, func() bool {
		report, _ := r.try("cotenant report %s --json", job)
		return strings.Contains(report, text)
	})
}

func TestApptainer(t *testing.T) {
	apptainer := filepath.Join(emutest.NVIDIA(t, "apptainer"), "bin", "apptainer")
	r := start(t, set("mode=mps")).as(0)
	// The image is the host's /usr. What --nv would mount of a real driver is mounted by hand.
	r.sh("mkdir -p image/{usr,etc,proc,sys,dev,tmp,var/tmp,root} && cp -P /bin /lib /lib64 image/ 2>/dev/null; cp %s image/", r.Path("bin", "gpuload"))
	run := func(options string) string {
		return fmt.Sprintf("%s exec --no-privs --no-mount tmp,home,cwd --pwd / --bind /usr,%s,%s:/work --env LD_LIBRARY_PATH=%s %s image /gpuload",
			apptainer, r.machine().Dir(), r.work, r.machine().LibDir(), options)
	}
	if output, err := r.try("%s --help", run("")); err != nil {
		t.Skipf("Apptainer cannot start a container here:\n%s", output)
	}
	r.want(r.finish(r.submit("--gres=shard:2", run("")+" info alloc=18G alloc=2G"), "FAILED"), "mps=1", "held_bytes=19327352832", "cotenant: out of GPU memory")
	r.want(r.sh("APPTAINER_MOUNT=mine srun --gres=shard:2 printenv APPTAINER_MOUNT"), "mine")

	clean := r.submit("--gres=shard:2", run("--cleanenv")+" alloc=1G wait=/work/done")
	r.awaitNote(clean, "no cap on compute")
	r.awaitNote(clean, "without cotenant's interposer")
	r.touch("done")
	r.want(r.finish(clean, "COMPLETED"), "cotenant: a process used the GPU")
}

// onConfiglessNode runs its arguments where Slurm has no files, and /run is the folder "run" beside it.
const onConfiglessNode = `#!/usr/bin/env -S unshare --mount sh -e
for dir in /etc/slurm /etc/cotenant; do [ ! -d $dir ] || mount -t tmpfs none $dir; done
[ ! -d /run/dbus ] || mount --bind /run/dbus ${0%/*}/run/dbus
mount --rbind ${0%/*}/run /run
exec env -u SLURM_CONF COTENANT_CONFIG=$COTENANT_SANDBOX/etc/cotenant.yaml "$@"
`

func TestAConfiglessNode(t *testing.T) {
	r := start(t, mixedNode, slurmConf("SlurmctldParameters=enable_configless")).as(0)
	if _, err := r.try("unshare -m true"); err != nil {
		t.Skip("cannot make a mount namespace here")
	}
	node, there := r.NodeNames[0], r.work+"/there"
	r.sh("cat >there <<'END'\n%sEND\nchmod +x there", onConfiglessNode)
	r.sh("mkdir -p run/{dbus,munge} && ln -s %s run/munge/munge.socket.2 && ln -s %s run/cotenant", r.MungeSocket(), r.RunDir(node))
	must(t, r.KillAgents())
	must(t, r.Signal("slurmd-"+node, syscall.SIGTERM))

	server := "--conf-server=127.0.0.1:" + r.sh("sed -n s/^SlurmctldPort=//p $SLURM_CONF")
	must(t, r.Spawn("slurmd-"+node, []string{"COTENANT_NODE=" + node}, there, "slurmd", "-D", "-N", node, server))
	r.awaitFiles("run/slurm/conf/gres.conf")
	r.startAgentWith(there, r.Path("bin", "cotenantd"))
	r.wantLimitsHold()
	r.want(r.sh("./there cotenant doctor"), "/run/slurm/conf/slurm.conf", "ok   driver", "ok   agent")
	r.refused("./there cotenant init", "this node is configless", "--inventory")
	r.wantNothingLeft()
}

func TestAPrivateDevShm(t *testing.T) {
	r := start(t).as(0)
	if _, err := r.try("unshare -m true"); err != nil {
		t.Skip("cannot make a mount namespace here")
	}
	r.refused("srun --gres=shard:2 unshare -m sh -c 'mount -t tmpfs none /dev/shm && mount -t tmpfs none /var/tmp && gpuload alloc=21G'", "cotenant: out of GPU memory")

	// Where the daemon is out of reach, CUDA carries on without it and says nothing.
	job := r.submit("--gres=shard:2 --gpu-mode=mps", `unshare -m sh -c 'mount -t tmpfs none $CUDA_MPS_PIPE_DIRECTORY && gpuload info wait=done'`)
	r.awaitNote(job, "no cap on compute")
	r.touch("done")
	r.want(r.finish(job, "COMPLETED"), "mps=0", "cotenant: a process used the GPU outside")
}

func TestAJobThatStartsItsOwnMPS(t *testing.T) {
	r := start(t)
	neighbour := r.submit("--gres=shard:2 --gpu-mode=mps", "gpuload touch=up busy-until=done")
	r.awaitFiles("up")
	for _, mode := range []string{"mps", "timeslice"} {
		output := r.finish(r.submit("--gres=shard:2 --gpu-mode="+mode, `
			export CUDA_MPS_PIPE_DIRECTORY=$PWD/$SLURM_JOB_ID CUDA_MPS_LOG_DIRECTORY=$PWD; mkdir $SLURM_JOB_ID
			nvidia-cuda-mps-control -d; gpuload info alloc=18G alloc=2G; echo quit | nvidia-cuda-mps-control; true`), "COMPLETED")
		r.want(output, "mps=1", "cotenant: out of GPU memory")
	}
	r.touch("done")
	r.wantNot(r.finish(neighbour, "COMPLETED"), "cotenant:")
	r.wantNothingLeft()
}

func TestAnAdoptedLogin(t *testing.T) {
	start(t, slurmConf("PrologFlags=Contain")).wantAnAdoptedLoginLimited()
}

func (r *rig) wantAnAdoptedLoginLimited() {
	t := r.t
	r.needCgroups()
	job := r.hold(1, "--gres=shard:2")[0]
	// pam_slurm_adopt moves a login into the cgroups of the job's extern step.
	pattern, leaf := "*/slurm_%s/uid_*/job_*/step_extern", "."
	if r.Cgroups == "v2" { // Slurm 26.05 makes the leaf only when it adopts a process
		pattern, leaf = "system.slice/%s_slurmstepd.scope/*/step_extern/user", "task_special"
	}
	cgroups, _ := filepath.Glob("/sys/fs/cgroup/" + fmt.Sprintf(pattern, r.NodeNames[0]))
	if len(cgroups) == 0 {
		t.Fatal("no cgroup is named like", pattern)
	}
	login := fmt.Sprintf("for dir in %s; do mkdir -p $dir/%s; echo $$ >$dir/%[2]s/cgroup.procs; done; export LD_LIBRARY_PATH=%s; ",
		strings.Join(cgroups, " "), leaf, r.machine().LibDir())
	if outside := r.sh("cotenant env"); outside != "" {
		t.Errorf("a shell outside the job was given:\n%s", outside)
	}
	r.refused(login+`eval "$(cotenant env)"; gpuload alloc=21G`, "cotenant: out of GPU memory")

	careless := r.command(t.Context(), "bash", "-c", login+"exec gpuload alloc=1G wait=done")
	must(t, careless.Start())
	r.awaitNote(job, "cotenant env")
	r.touch("done")
	_ = careless.Wait() // Slurm may kill it first
	r.finish(job, "COMPLETED")
}

func TestSuspensionPreemptionAndTimeLimits(t *testing.T) {
	r := start(t, oneGPU, set("mode=mps"), slurmConf("PreemptType=preempt/partition_prio", "PreemptMode=CANCEL", "PartitionName=urgent Nodes=ALL PriorityTier=9"))
	must(t, r.machine().SetUnsafeKill(true))
	const saturate = "gpuload --kernel=100ms --burst=1s busy-until=never"
	neighbour := r.submit("--gres=shard:2 -p urgent", "gpuload --gap=20ms busy-until=done")
	timed, preempted := r.submit("--gres=shard:2 -p urgent --time=60", saturate), r.submit("--gres=shard:2", saturate)
	r.awaitBusy(timed)
	r.awaitBusy(preempted)

	// It is between CUDA calls when it is stopped: the emulator, unlike a GPU, has a lock to be caught holding.
	suspended := r.submit("--gres=shard:2 -p urgent", "gpuload alloc=18G touch=up wait=resumed busy=10ms alloc=2G")
	r.awaitFiles("up")
	r.sh("scontrol suspend %s", suspended)
	r.finish(r.submit("--gres=shard:2 -p urgent", "gpuload alloc=18G busy=10ms"), "COMPLETED")
	r.finish(preempted, "PREEMPTED")
	r.sh("scontrol update job %s EndTime=now+1", timed)
	r.restartAgents()
	r.sh("scontrol resume %s; touch resumed", suspended)
	r.want(r.finish(suspended, "FAILED"), "busy: ", "cotenant: out of GPU memory")

	r.finish(timed, "TIMEOUT")
	r.touch("done")
	r.finish(neighbour, "COMPLETED")
	r.wantNothingLeft()
}

func TestOneUserCannotReachAnothersJob(t *testing.T) {
	r := start(t, set("mode=mps"), slurmConf("PrivateData=jobs"))
	job := r.as(alice).hold(1, "--gres=shard:2 -J secret-name")[0]
	dir := filepath.Join(r.RunDir(r.NodeNames[0]), "jobs", job)
	other, owner := r.as(bob), r.as(alice)
	for _, attempt := range []string{"cat " + dir + "/meter", "cat " + dir + "/grant", "cat " + r.database(), "ls " + dir + "/../../mps/0.13/pipe"} {
		other.refused(attempt, "Permission denied")
	}
	for _, attempt := range []string{"echo {} > " + dir + "/grant", "ln -sf /etc/passwd " + dir + "/meter", "touch " + dir + "/steps/1", "mkdir " + dir + "0"} {
		owner.refused(attempt, "Permission denied")
	}
	other.hook("epilog", job)
	other.refused("cotenant report " + job)
	other.wantNot(other.sh("cotenant status; cotenant jobs; cotenant env"), "secret-name", "export")
	owner.want(owner.sh("cotenant status"), "secret-name")

	// The meter is the job's to write, and wrecking it gains nothing.
	r.want(r.finish(owner.submit("--gres=shard:1", ": > $COTENANT_METER; env -u CUDA_MPS_PIPE_DIRECTORY gpuload alloc=30G wait=never"), "FAILED"), "cotenant: ")
	if _, err := os.Stat(dir); err != nil || r.report(job).Allocations[0].Mode != share.MPS {
		t.Errorf("the job was disturbed: %v", err)
	}
	r.touch("done")
	r.finish(job, "COMPLETED")
}

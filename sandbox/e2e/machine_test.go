package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// needOwnMachine guards the tests that change the machine itself: its services, its files and its clock.
func needOwnMachine(t *testing.T) {
	if boot, _ := os.ReadFile("/proc/cmdline"); !strings.Contains(string(boot), "systemd.unit=matrix.service") {
		t.Skip("this is for the virtual machine of `make test-systemd`")
	}
}

// installForSystemd follows docs/install.md, with every path and user as they are by default.
func (r *rig) installForSystemd() {
	r.useInstalled(install(r.t, "/usr"))
	r.t.Cleanup(func() {
		if r.t.Failed() {
			journal, _ := r.try("journalctl --no-pager --lines=80 --unit='cotenant*'")
			r.t.Log(journal)
		}
		_, _ = r.try("systemctl stop 'cotenant*'; rm -r /etc/cotenant /etc/default/cotenant /run/cotenant /var/lib/cotenant*")
	})
	node := r.NodeNames[0]
	r.sh(`id slurm || useradd --system slurm
		cd $COTENANT_SANDBOX && sed -i s/^SlurmUser=.*/SlurmUser=slurm/ $SLURM_CONF && chown -R slurm state && chmod 1777 run
		rm etc/cotenant.yaml && ln -s /run/cotenant %s && echo driver_root: %s >/etc/cotenant/cotenant.yaml
		printf '%%s\n' SLURM_CONF=$SLURM_CONF %s >/etc/default/cotenant`, r.RunDir(node), r.machine().Dir(), strings.Join(r.driverPaths(), " "))
	r.sh("cotenant init >cotenant.patch && " + applyPatch)
	r.restartSlurm()
	r.sh("systemctl enable --now cotenantd")
	r.await("the agent to publish its GPUs", func() bool { _, err := r.try("cotenant filter-table"); return err == nil })
	r.sh("systemctl enable --now cotenant-coschedule && cotenant doctor")
}

func TestTheUnitsUnderSystemd(t *testing.T) {
	needOwnMachine(t)
	t.Setenv("TMPDIR", "/srv") // the co-scheduler has a /tmp of its own
	r := startAlone(t, stockCluster, mixedNode)
	t.Setenv("TMPDIR", "/tmp")
	r.installForSystemd()
	user := r.as(alice)
	mainPIDs := func() string { return r.sh("systemctl show --value --property=MainPID cotenantd cotenant-coschedule") }

	user.across(func() {
		daemon, before := r.mpsDaemon(), strings.Fields(mainPIDs())
		r.want(r.sh("cat /proc/%d/cgroup", daemon), "cotenantd.service")
		r.sh("systemctl reload cotenantd && systemctl stop cotenantd && systemctl start cotenantd && systemctl restart cotenantd")
		r.sh("systemctl kill --kill-whom=main --signal=KILL cotenantd")
		r.await("systemd to start the agent again", func() bool { _, err := r.try("cotenant status"); return err == nil })
		killed := strings.Fields(mainPIDs())
		r.sh("%s/../etc/packaging/after-change configure", r.Products)
		if after := strings.Fields(mainPIDs()); after[0] == killed[0] || after[1] == before[1] {
			t.Errorf("an upgrade did not restart both services: their pids were %v, and are %v", killed, after)
		}
		if now := r.mpsDaemon(); now != daemon {
			t.Errorf("the MPS daemon was process %d, and is %d", daemon, now)
		}

		// It may open its own instance's two capabilities, and not its neighbour's.
		opened := user.sh("srun --gres=shard:1 --gpu-mode=mig sh -c 'for cap in %s/dev/nvidia-caps/*; do test -r $cap && echo open || echo closed; done'", r.machine().Dir())
		if strings.Count(opened, "open") != 2 || strings.Count(opened, "closed") != 2 {
			t.Errorf("a MIG job's access to the capabilities:\n%s", opened)
		}
	})

	const learn = "srun -J train --gpu-share=auto gpuload alloc=6G busy=1s"
	user.sh(learn)
	r.await("the co-scheduler to learn", func() bool {
		_, err := r.try("grep -r '^work.*peaked at 6' /var/lib/cotenant-pack/users")
		return err == nil
	})
	r.want(user.sh(learn), "auto chose", "peaked at 6")
	r.awaitEmptyQueue()
	r.wantNot(strings.ToLower(r.sh("journalctl --no-pager --unit='cotenant*'")), "level=error", "not permitted", "permission denied", "read-only", "failed with result 'exit-code'")

	r.wantAStartingJobSpared(func() { r.sh("systemctl restart cotenantd") })
	r.sh(applyPatch+" -R && make -C %s/.. uninstall PREFIX=/usr", r.Products)
	if states, _ := r.try("systemctl is-active cotenantd cotenant-coschedule; ls /etc/systemd/system/*/cotenant* 2>/dev/null"); states != "inactive\ninactive" {
		t.Errorf("after removal the services are:\n%s", states)
	}
}

func TestTheClockJumps(t *testing.T) {
	needOwnMachine(t)
	r := startAlone(t, mixedNode)
	jump := func(by time.Duration) {
		to := unix.NsecToTimespec(time.Now().Add(by).UnixNano())
		must(t, unix.ClockSettime(unix.CLOCK_REALTIME, &to))
	}
	began := time.Now()
	var jobs []string
	r.across(func() {
		jobs = strings.Fields(r.sh("squeue -ho %i"))
		// It ends ahead, since Slurm's own timers wait for a clock that was set back to catch up.
		for _, by := range []time.Duration{-2 * time.Hour, 4 * time.Hour} {
			t.Log("a jump of", by)
			jump(by)
			for _, job := range jobs {
				sampled := r.report(job).Usage.Seconds
				r.await(fmt.Sprintf("samples of job %s after a jump of %v", job, by), func() bool { return r.report(job).Usage.Seconds > sampled+2 })
			}
		}
		t.Log("new jobs")
	})
	elapsed := time.Since(began).Seconds() // by the monotonic clock
	for _, job := range jobs {
		const mostWatts = 400
		if use := r.report(job).Usage; use.Seconds > elapsed || use.Kernels.BusySeconds > elapsed || use.EnergyJoules != nil && *use.EnergyJoules > mostWatts*elapsed {
			t.Errorf("job %s ran for under %.0f s, and used %+v", job, elapsed, use)
		}
	}
}

package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"cotenant/agent/doctor"
	"cotenant/sandbox/cluster"
)

// failures runs doctor, and returns the cures of the checks that failed.
func (r *rig) failures() map[string]string {
	r.t.Helper()
	output, err := r.command(r.t.Context(), "cotenant", "doctor", "--json").Output()
	var report doctor.Report
	must(r.t, json.Unmarshal(output, &report))
	cures := map[string]string{}
	for _, finding := range report.Checks {
		if finding.Status == doctor.Fail {
			cures[finding.Check] = finding.Cure
		}
	}
	if (err != nil) != (len(cures) > 0) {
		r.t.Errorf("doctor ended with %v after finding %v", err, cures)
	}
	return cures
}

// wantFailure returns the cure of the one check that must fail.
func (r *rig) wantFailure(check string) string {
	r.t.Helper()
	cures := r.failures()
	if len(cures) != 1 || cures[check] == "" {
		r.t.Fatalf("want only %s to fail, got %v", check, cures)
	}
	return cures[check]
}

func TestDoctorOnALiveCluster(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.Accounting, o.MIGGPUs = true, 1 })
	r.wantNot(r.sh("cotenant doctor"), "skip ")
	if os.Geteuid() == 0 {
		r.as(alice).sh("cotenant doctor")
	}

	t.Run("the cure for limits is a working command", func(t *testing.T) {
		r := r.in(t)
		r.sh("sacctmgr -i modify qos normal set MaxTRESPerUser=gres/gpu=2 && sacctmgr -i add account lab GrpTRES=gres/gpu=1 && " +
			"sacctmgr -i add user proxy account=lab MaxTRES=gres/gpu=1")
		cure := r.wantFailure("limits")
		r.want(cure, "MaxTRESPerUser=gres/shard=16", "name=lab set GrpTRES=gres/shard=8", "name=proxy account=lab")
		r.sh("%s", strings.ReplaceAll(cure, "sacctmgr", "sacctmgr -i"))
		r.sh("cotenant doctor")
	})

	t.Run("compute mode", func(t *testing.T) {
		r := r.in(t)
		lib := nvml.New(nvml.WithLibraryPath(r.machine().NVMLPath()))
		succeed := func(ret nvml.Return) {
			if ret != nvml.SUCCESS {
				t.Fatal(ret)
			}
		}
		succeed(lib.Init())
		uuid := r.machine().GPUs()[0].UUID
		device, ret := lib.DeviceGetHandleByUUID(uuid)
		succeed(ret)
		succeed(device.SetComputeMode(nvml.COMPUTEMODE_EXCLUSIVE_PROCESS))
		r.want(r.wantFailure("compute-mode"), uuid)
		succeed(device.SetComputeMode(nvml.COMPUTEMODE_DEFAULT))
		succeed(lib.Shutdown())
	})

	t.Run("a plugin built for another Slurm", func(t *testing.T) {
		r := r.in(t)
		r.refused("cotenant doctor --for-slurm 99.05", "Under Slurm 99.05", "make packages")
	})

	must(t, r.KillAgents())
	r.wantFailure("agent")
}

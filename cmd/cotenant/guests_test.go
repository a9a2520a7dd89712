package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

const guestMark = "[cotenant-options: guest=25600m]"

func hostWithGuests(t *testing.T, c cluster) {
	host := fleettest.NewHost(t)
	host.Slurm(c)
	host.Write("cotenant.yaml", fmt.Sprintf("slurm_bin_dir: %q\nrun_dir: %q\npolicies: [{qos: low, guests: true}]\n", host.SlurmBinDir, host.RunDir))
}

func TestALoginNodeShowsWhatAGuestGainedAndItsOwnerLost(t *testing.T) {
	owner := fleettest.Run(fleettest.Spec{ID: 1, Length: time.Hour, Busy: 0.3, MemoryGiB: 40})
	owner.Usage.Hosting = &share.Hosting{Seconds: 1200, LostSeconds: 6, MemoryWaitSeconds: 2}
	guest := fleettest.RunningJob(fleettest.Guest(fleettest.Spec{ID: 2, Length: 20 * time.Minute, Busy: 0.5, MemoryGiB: 8}), time.Minute)
	c := cluster{Nodes: []node{{Name: "n1", Taken: []int{-1, -1}, Guests: []bool{true, true}}}, Jobs: []job{
		fleettest.RunningJob(owner, time.Minute), guest,
		{"JobID": "3", "State": "RUNNING", "NodeList": "n1", "tres-per-node": "gres:nic:1", "admin_comment": guestMark, "StartTime": fmt.Sprint(time.Now().Unix())},
	}}
	hostWithGuests(t, c)
	for _, command := range []string{"status", "top"} {
		printed(t, command, "job 2, a guest, has gained 10 min", "job 1 has had guests for 20 min, and lost at most 8 s", "3 train ada guest", "80% ", "48.0 GiB of 80.0 GiB")
	}
	printed(t, "report 1", "idle GPU time for 20 min, and delayed its kernels by at most 6 s", "waited 2 s")
	printed(t, "report 2", "as a guest on one", "10 min was time that others held and left idle. They lost at most 6 s to it")
	printed(t, "report 3", "has sent no figures yet")
	if out := printed(t, "idle"); strings.Contains(out, "Job 3") {
		t.Errorf("a guest holds nothing, and so is never idle:\n%s", out)
	}

	c.Jobs = c.Jobs[:1]
	hostWithGuests(t, c)
	printed(t, "status", "whole 1 100% - - of 80.0 GiB") // The GPU's load is unknown without its guest's.
}

func TestAvailOffersPlacesForGuests(t *testing.T) {
	hostWithGuests(t, cluster{Nodes: []node{
		{Name: "n1", Taken: []int{-1, -1, -1}, Guests: []bool{false, false, true}},
		{Name: "n2", Taken: []int{-1}, Guests: []bool{false}, CPUs: 8}, {Name: "n3", Taken: []int{-1}, Guests: []bool{false}, State: "DOWN"},
	}})
	printed(t, "avail -q low", "has 1 guest, and 2 places for more. The best is idle about 75% of the time: --qos=low --gpu-guest=30G", "1 GPU on nodes that are down")
	printed(t, "avail --json", `"guests": null`)
}

func TestExplainSaysWhyAGuestWaits(t *testing.T) {
	for _, c := range []struct {
		guests          []bool
		reason, restart string
		want            string
	}{
		{[]bool{true, true}, "Resources", "0", "no GPU that it may use has a place"},
		{[]bool{false, true}, "Resources", "0", "needs 25.0 GiB of GPU memory, and the most that a GPU has for one is 20.0 GiB"},
		{[]bool{true, false}, "Priority", "0", "a GPU has a place for it"},
		{[]bool{true, false}, "BeginTime", "1", "has gone back to the queue, and tries again"},
		{[]bool{true, false}, "JobHeldUser", "1", "scontrol release 9"},
		{[]bool{true, false}, "QOSMaxJobsPerUserLimit", "0", "a limit of QOS normal"},
	} {
		hostWithGuests(t, cluster{
			Nodes: []node{{Name: "n1", Taken: []int{-1, -1}, Guests: c.guests}},
			Jobs:  []job{{"JobID": "9", "tres-per-node": "gres:nic:1", "admin_comment": guestMark, "Reason": c.reason, "RestartCnt": c.restart}},
		})
		printed(t, "explain 9", c.want)
	}
}

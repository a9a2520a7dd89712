package main

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

// An answer is what a command must and must not print on a cluster.
type answer struct {
	cluster
	command        string
	want, unwanted []string
}

func checkAnswers(t *testing.T, answers map[string]answer) {
	for name, a := range answers {
		t.Run(name, func(t *testing.T) {
			fleettest.NewHost(t).Slurm(a.cluster)
			lacks(t, printed(t, a.command, a.want...), a.unwanted...)
		})
	}
}

func some(texts ...string) []string { return texts }

func runningOn(name, user, gres string, cpus int) job {
	return job{"JobID": "1", "State": "RUNNING", "NodeList": name, "UserName": user, "tres-per-node": gres, "tres-alloc": fmt.Sprint("cpu=", cpus)}
}

// inPartition has one node, in partition p, on which a user holds a quarter of the GPU.
func inPartition(rules, user string, jobs ...job) cluster {
	return cluster{
		Nodes: []node{{Name: "n1", Taken: []int{2}, Partition: "p"}}, Partitions: some("PartitionName=p State=UP " + rules),
		Jobs: append(jobs, runningOn("n1", user, "gres:shard:2", 2)),
	}
}

func TestAvailOffersNothingThatWouldWaitOrFail(t *testing.T) {
	empty, nothing := []node{{Name: "n1", Taken: []int{0}}}, some("--gpu-share", "--gres=shard")
	billed := func(weights, flags string) cluster {
		c := withLimits("MaxTRESPJ=billing=10", []node{{Name: "n1", Taken: []int{0}, Partition: "p"}})
		c.Partitions, c.Settings["PriorityFlags"] = some("PartitionName=p State=UP TRESBillingWeights="+weights), flags
		return c
	}
	besideWhole := func(otherCPUs int, version string) cluster {
		return cluster{
			Nodes: []node{{Name: "n1", Taken: []int{-1, 0}, CPUs: 2 + otherCPUs, SocketPerGPU: true}},
			Jobs:  []job{runningOn("n1", "bob", "gres:gpu:1", 2)}, Settings: map[string]string{"SLURM_VERSION": version},
		}
	}
	checkAnswers(t, map[string]answer{
		"another user's node": {inPartition("ExclusiveUser=YES", "bob"), "avail", some("one user at a time"), nothing},
		"one's own node":      {inPartition("ExclusiveUser=YES", ownName()), "avail", some("--gpu-share=75%"), nil},
		"reservations only":   {inPartition("ReqResv=YES", "bob"), "avail", some("jobs that have a reservation"), nothing},
		"several nodes only":  {inPartition("MinNodes=2", "bob"), "avail", some("2 nodes or more"), nothing},
		"whole nodes only":    {inPartition("OverSubscribe=EXCLUSIVE", "bob"), "avail", some("only the GPUs of idle nodes"), some("closed to you")},
		"billing by CPUs":     {withLimits("MaxTRESPJ=billing=2", empty), "avail", some("--gpu-share=25%", "allows 2 billing units"), nil},
		"billing by weights":  {billed("CPU=1,Mem=0.128G,GRES/shard=1", ""), "avail", some("--gpu-share=37.5%"), nil},
		"the dearest weight":  {billed("CPU=1,GRES/shard=2", "MAX_TRES"), "avail", some("--gpu-share=62.5%"), nil},
		"a full queue":        {withLimits("GrpSubmitJobs=1(1)", empty), "avail", some("allows 1 queued or running job"), nothing},
		"a named QOS":         {withLimits("", empty), "avail -A physics -q normal", some("--account=physics --qos=normal --gpu-share=100%"), nil},
		"a full socket":       {besideWhole(8, "22.05.8"), "avail", some("surely free beside their GPU"), nothing},
		"a free socket":       {besideWhole(0, "22.05.8"), "avail", some("--gpu-share=100%"), some("surely")},
		"a mended Slurm":      {besideWhole(8, "23.11.5"), "avail", some("--gpu-share=75%"), some("surely")},
		"a dead agent": {
			cluster{Nodes: []node{{Name: "n1", Taken: []int{0}, Edit: func(o *share.Offer) { o.AgentDown = true }}}},
			"avail", some("agent is down there", "--gres=gpu:1"), nothing,
		},
		"room for a short job": {
			cluster{Nodes: empty, Reservations: "ReservationName=m StartTime=" + inAnHour() + " Nodes=n1"}, "avail", some("room only if you add"), some("also"),
		},
	})
}

func TestAvailSaysWhereReservationsAreHidden(t *testing.T) {
	fleettest.NewHost(t).Slurm(cluster{Nodes: []node{{Name: "n1", Taken: []int{0}}}, Settings: map[string]string{"PrivateData": "reservations"}})
	if out := printed(t, "avail"); strings.Contains(out, "Reservations are hidden") == (os.Geteuid() == 0) {
		t.Errorf("they are hidden from all but root:\n%s", out)
	}
}

func TestAvailRefusesAUserWithNoAccount(t *testing.T) {
	host := fleettest.NewHost(t)
	host.Slurm(withLimits("", []node{{Name: "n1", Taken: []int{0}}}))
	host.Write("sacctmgr", "#!/bin/sh\n")
	if _, _, err := invoke(t, "avail"); err == nil || !strings.Contains(err.Error(), "in no Slurm account") {
		t.Error(err)
	}
}

func TestExplainNamesTheTrueObstacle(t *testing.T) {
	asking := func(gres string, more job) []job {
		more["JobID"], more["tres-per-node"] = "9", "gres:"+gres
		return []job{more}
	}
	free, full := node{Name: "n1", Taken: []int{0}}, node{Name: "n2", Taken: []int{8}}
	reserved, noOffer := node{Name: "n3", Taken: []int{0}, State: "IDLE+RESERVED"}, some("would start now")
	elsewhere := func(rules ...string) cluster {
		c := cluster{Nodes: []node{{Name: "n1", Taken: []int{5}}, {Name: "n2", Taken: []int{0}}}, Jobs: asking("shard:4", job{})}
		for i, rule := range rules {
			c.Partitions = append(c.Partitions, fmt.Sprintf("PartitionName=p%d State=UP %s", i, rule))
			c.Nodes[1].Partition += fmt.Sprintf("p%d,", i)
		}
		return c
	}
	parts := append(asking("shard:2", job{"JobArrayID": "9+0", "Reason": "None"}), job{"JobID": "10", "JobArrayID": "9+1", "tres-per-node": "gres:gpu:1", "ReqNodes": "n2"})
	inAYear := fmt.Sprint(time.Now().AddDate(1, 0, 0).Unix())
	checkAnswers(t, map[string]answer{
		"another part": {cluster{Nodes: []node{free, full}, Jobs: parts}, "explain 9", some("part 9+1 waits: it needs 1 whole GPU"), some("there is room for it")},
		"its nodelist": {
			cluster{Nodes: []node{free, full}, Jobs: asking("gpu:1", job{"ReqNodes": "n2"})}, "explain 9", some("own --nodelist=n2, and without that there would be room on n1"), nil,
		},
		"a reserved node": {cluster{Nodes: []node{reserved}, Jobs: asking("shard:2", job{})}, "explain 9", some("n3 is reserved"), some("full")},
		"one of three":    {cluster{Nodes: []node{free, full, reserved}, Jobs: asking("gpu:1", job{"NumNodes": "3"})}, "explain 9", some("n3 is reserved"), nil},
		"a drained node": {
			cluster{Nodes: []node{full, {Name: "n3", Taken: []int{0}, State: "IDLE+DRAIN"}}, Jobs: asking("shard:2", job{})},
			"explain 9", some("nodes that are open to it is full", "n3 is drained"), nil,
		},
		"another user's node": {inPartition("ExclusiveUser=YES", "bob", asking("shard:2", job{"Partition": "p"})...), "explain 9", some("n1 has another user's job"), noOffer},
		"billing": {
			withLimits("MaxTRESPJ=billing=2", []node{free}, asking("shard:8", job{"tres-alloc": "cpu=8,mem=64000M"})...),
			"explain 9", some("asks for 8 billing units", "--gpu-share=25%"), some("--gpu-share=100%"),
		},
		"too long": {
			withLimits("MaxWallPJ=5", []node{free}, asking("shard:2", job{"TimeLimit": "20:00", "Reason": "None"})...),
			"explain 9", some("allows a time limit of 5 min", "--gpu-share=25% --time=00:05:00"), nil,
		},
		"its own place in the queue": {withLimits("GrpSubmitJobs=1(1)", []node{{Name: "n1", Taken: []int{7}}}, asking("shard:2", job{})...), "explain 9", some("--gpu-share=12.5%"), some("QOS")},
		"an unknown limit":           {cluster{Nodes: []node{free}, Jobs: asking("shard:2", job{"Reason": "AssocGrpBillingMinutes"})}, "explain 9", nil, noOffer},
		"a hidden reservation": {
			cluster{Nodes: []node{free}, Jobs: asking("shard:2", job{"Reason": "ReqNodeNotAvail, May be reserved for other job"})}, "explain 9", some("shorter --time"), noOffer,
		},
		"closed partitions": {elsewhere("AllowGroups=daemon", "RootOnly=YES", "Hidden=YES"), "explain 9", some("--gpu-share=37.5%"), some("--partition")},
		"many partitions":   {elsewhere("", "", "", ""), "explain 9", some("--partition=p0", "--gpu-share=37.5%"), nil},
		"no start at all":   {cluster{Nodes: []node{free}, Jobs: asking("shard:9", job{"StartTime": inAnHour()})}, "explain 9", some("never start"), some("estimate")},
		"sent back": {
			cluster{Nodes: []node{free}, Jobs: asking("shard:2", job{"Reason": "None", "RestartCnt": "1", "EligibleTime": inAnHour()})},
			"explain 9", some("gone back to the queue"), some("there is room"),
		},
		"no estimate": {cluster{Nodes: []node{full}, Jobs: asking("shard:2", job{"StartTime": inAYear})}, "explain 9", nil, some("estimate")},
	})
}

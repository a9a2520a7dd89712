package slurm

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"cotenant/agent/share"
)

func shownJob(name, gres string) string {
	return fmt.Sprintf(`JobId=10 ArrayJobId=8 ArrayTaskId=1 JobName=%s
   UserId=ada(1001) GroupId=domain users(513) MCS_label=N/A
   Priority=42 Nice=0 Account=(null) QOS=normal
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   SubmitTime=1700000000 EligibleTime=1700000000
   StartTime=1700000060 EndTime=Unknown Deadline=N/A
   Partition=gpu AllocNode:Sid=login:1449
   ReqNodeList=(null) ExcNodeList=n[7-8]
   NumNodes=3 NumCPUs=6 NumTasks=3 CPUs/Task=2 ReqB:S:C:T=0:0:*:*
     Nodes=n[01-02] CPU_IDs=0-1,16 Mem=100 GRES=%s
     Nodes=n03 CPU_IDs=4 Mem=100 GRES=
   MinCPUsNode=2 MinMemoryCPU=100M MinTmpDiskNode=0
   Command=/home/ada/a b.sh
   TresPerNode=gres:shard:3
`, name, gres)
}

func TestParseJob(t *testing.T) {
	job, err := parseJob(shownJob("a b Restarts=9", "shard:3(IDX:1)"), "n02")
	got := fmt.Sprintln(job.JobID, job.DisplayID, job.Restart, job.Start.Unix(), job.UID, job.GID, job.User, job.Account, job.Name, job.Command,
		job.Nodes, job.CPUs, job.Excluded, job.Deadline.IsZero())
	if want := "10 8_1 2 1700000060 1001 513 ada  a b Restarts=9 /home/ada/a b.sh [n01 n02] [0 1 16] n[7-8] true\n"; err != nil || got != want {
		t.Errorf("%v\n got %swant %s", err, got, want)
	}
}

func TestHoldingsInEveryRelease(t *testing.T) {
	for gres, want := range map[string][]Holding{
		"shard:3(IDX:1)":                      {{"shard", 1, 3}},
		"shard:a:2(IDX:1),shard:b:0(IDX:)":    {{"shard", 1, 2}},
		"shard:3(0/8,3/8)":                    {{"shard", 1, 3}},
		"shard:a100:3(-/8,0/8,3/8)":           {{"shard", 2, 3}},
		"shard:4(2/8,2/8)":                    {{"shard", 0, 2}, {"shard", 1, 2}},
		"mps:50(IDX:0),bandwidth(CNT:4)":      {{"mps", 0, 50}},
		"gpu:4090:3(IDX:0,2-3)":               {{"gpu", 0, 1}, {"gpu", 2, 1}, {"gpu", 3, 1}},
		"gpu:(null):1(IDX:5),gpumem(CNT:100)": {{"gpu", 5, 1}},
	} {
		job, err := parseJob(shownJob("x", gres), "n01")
		if diff := cmp.Diff(want, job.GPUs); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", gres, err, diff)
		}
	}
}

func TestANameCannotForgeFacts(t *testing.T) {
	for _, name := range []string{
		"x\n     Nodes=n01 CPU_IDs=0-15 Mem=1 GRES=shard:8(IDX:0)",
		"x\n   UserId=root(0) GroupId=root(0) MCS_label=N/A",
		strings.SplitN(shownJob("x", "shard:8(IDX:0)"), "JobName=", 2)[1] + "\nJobId=11 JobName=y",
	} {
		if _, err := parseJob(shownJob(name, "shard:1(IDX:0)"), "n01"); !errors.Is(err, ErrAmbiguous) {
			t.Errorf("%.50q: %v", name, err)
		}
	}
}

func FuzzJobName(f *testing.F) {
	f.Add("x\n     Nodes=n09 CPU_IDs=0 Mem=1 GRES=shard:8(IDX:0)")
	f.Fuzz(func(t *testing.T, name string) {
		job, err := parseJob(shownJob(name, "shard:1(IDX:0)"), "n01")
		if err == nil && (job.UID != 1001 || job.Partition != "gpu" || !cmp.Equal(job.GPUs, []Holding{{"shard", 0, 1}})) {
			t.Errorf("%+v", job)
		}
	})
}

func FuzzSlurmOutput(f *testing.F) {
	f.Add(shownJob("x", "shard:3(0/8,3/8)"))
	f.Add("n[1-3,07]-[1-2],m")
	f.Add("NodeName=n CPUEfctv=4\n   Extra={\"cotenant\":{\"gpus\":[{}]}}\nslurmd: Gres Name=gpu Type=a Count=2 File=/dev/nvidia[0-1]")
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = parseJob(text, "n01")
		_, _ = parseDevices(text)
		parseNodes(text)
		if hosts, _ := ExpandHosts(text); len(hosts) > maxListItems+len(text) {
			t.Errorf("%d hosts", len(hosts))
		}
	})
}

func TestExpandHosts(t *testing.T) {
	hosts, err := ExpandHosts("c[1-2]-[09-10],gpu3")
	if want := []string{"c1-09", "c1-10", "c2-09", "c2-10", "gpu3"}; err != nil || !cmp.Equal(hosts, want) {
		t.Errorf("%v, %v", hosts, err)
	}
	for _, list := range []string{"n[1-", "n[3-1]", "n[0-999999999]", "n[0-9999][0-9999]"} {
		if _, err := ExpandHosts(list); err == nil {
			t.Errorf("%s was accepted", list)
		}
	}
}

// Slurm's index is a position in this list, which need not be the device's number.
func TestParseDevices(t *testing.T) {
	devices, err := parseDevices(`slurmd: Gres Name=shard Type=a Count=4 Index=3 ID=1918986455 File=/dev/nvidia3 (null)
slurmd: Gres Name=gpu Type=a Count=1 Index=3 ID=7696487 File=/dev/nvidia3 Cores=0-15 CoreCnt=32 Links=-1,0 Flags=HAS_FILE
slurmd: Gres Name=gpu Type=(null) Count=2 Index=0 ID=7696487 File=/dev/nvidia[0-1] (null)
slurmd: Gres Name=gpu Type=1g.10gb Count=1 Index=66 ID=7696487 File=/dev/nvidia2,/dev/nvidia-caps/nvidia-cap66 (null)
slurmd: Gres Name=bandwidth Type=(null) Count=4 ID=1`)
	want := []Device{
		{File: "/dev/nvidia3", Type: "a", Cores: "0-15", Counts: map[string]int{"gpu": 1, "shard": 4}}, {File: "/dev/nvidia0", Type: "", Counts: map[string]int{"gpu": 1}},
		{File: "/dev/nvidia1", Type: "", Counts: map[string]int{"gpu": 1}}, {File: "/dev/nvidia2,/dev/nvidia-caps/nvidia-cap66", Type: "1g.10gb", Counts: map[string]int{"gpu": 1}},
	}
	if diff := cmp.Diff(want, devices); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
}

func TestASitesExtraIsKept(t *testing.T) {
	extra, err := withOffer(`{"rack": "A 1", "cotenant": 0}`, share.Offer{Version: 1})
	nodes := parseNodes("NodeName=n1 CoresPerSocket=8\n   CPUEfctv=32 CPUTot=32 Sockets=2 ThreadsPerCore=2\n   Extra=" + extra + "\n")
	if err != nil || !strings.Contains(extra, `"rack":"A 1"`) || nodes[0].Offer.Version != 1 || nodes[0].Cores() != 16 {
		t.Errorf("%s, %+v, %v", extra, nodes, err)
	}
	if _, err := withOffer("spare fan on order", share.Offer{}); !errors.Is(err, ErrExtraTaken) {
		t.Error(err)
	}
}

func TestResizedKeepsTheRestOfTheRequest(t *testing.T) {
	for request, want := range map[string]string{
		"gres:shard:2": "shard:4", "gres/shard:a100=2,gres/nvme:1": "shard:a100:4,nvme:1", "gres:shard": "shard:4",
		"gres:shard:a100": "shard:a100:4", "gres:mps:4090:1": "mps:4090:4",
	} {
		if got := (Job{Request: request}).resized(4); got != want {
			t.Errorf("%s: %s", request, got)
		}
	}
}

func TestARemarkKeepsEveryLineOfAComment(t *testing.T) {
	for _, comment := range []string{"one line", "first\nsecond\n\nfourth", "settings:\n   LR=0.1\n   Comment=kept", "(null) results"} {
		shown := shownJob("x\n   Comment=a name", "shard:1(IDX:0)")
		shown = strings.Replace(shown, "   TresPerNode=", "   Comment="+comment+" \n   StdErr=/a.out\n   TresPerNode=", 1)
		job, err := parseJob(shown, "n01")
		if got := job.Remark("waiting"); err != nil || got != "Comment="+comment+" [cotenant: waiting]" {
			t.Errorf("%q became %q, %v", comment, got, err)
		}
	}
}

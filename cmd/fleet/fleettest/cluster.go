package fleettest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/summary"
)

// Cluster is a made-up slurmctld. Its nodes have GPUs of 80 GiB and 8 shards, with 8 CPUs and 64,000 MiB for each.
type Cluster struct {
	// CountsByGPU makes it show each GPU's shards, as Slurm does from 23.11. Otherwise the nodes' offers have them.
	CountsByGPU bool
	Settings    map[string]string
	Partitions  []string // lines of `scontrol -o show partition` beside that of the default one, gpu
	Nodes       []Node
	Jobs        []Job
	// These are printed as they are.
	Reservations, AssocMgr string
}

// Node is one of a Cluster's.
type Node struct {
	Name      string
	Taken     []int // shards on each GPU; -1 for one that is held whole
	CPUs, MiB int   // what jobs hold beyond the shards' own part
	State     string
	Partition string
	// SocketPerGPU gives each GPU a socket of its own, which its Cores= name.
	SocketPerGPU bool
	// Guests says of each GPU whether it has a guest. It is nil for a node that takes none.
	Guests []bool
	// Edit changes what its agent has published.
	Edit func(*share.Offer)
}

// Job is a row of squeue, by its columns. Those that are not given have the values of a pending job of ada's.
type Job map[string]string

// RunningJob is the row of a run whose node has published its figures this long ago.
func RunningJob(run share.Run, age time.Duration) Job {
	at, held, usage := time.Now().Add(-age), run.Allocations[0], run.Usage
	run.Start, run.End = at.Add(-time.Duration(usage.Seconds)*time.Second), nil
	recent := share.Sample{Time: at, Seconds: 60, GPUBusy: &usage.GPUBusy.Mean, GPUUsed: &usage.GPUUsed.Mean, GPUMemory: &usage.GPUMemory.Peak}
	return Job{
		"JobID": fmt.Sprint(run.JobID), "JobArrayID": run.DisplayID, "State": "RUNNING", "NodeList": run.Node, "StartTime": fmt.Sprint(run.Start.Unix()),
		"tres-per-node": fmt.Sprintf("gres:%s:%d", held.GRES, held.Count), "admin_comment": summary.WithLive("", summary.Live{Run: run, Recent: recent}),
	}
}

var jobDefaults = Job{
	"UserID": "1000", "UserName": "ada", "Account": "physics", "QOS": "normal", "Name": "train", "State": "PENDING", "Reason": "Resources",
	"Partition": "gpu", "NumNodes": "1", "tres-alloc": "cpu=1,mem=1000M,node=1", "TimeLimit": "UNLIMITED", "Command": "/home/ada/project/train.sh",
}

// columns are those that slurm.Client.List asks for. The scripted squeue fails if it is asked for others.
var columns = strings.Fields(`JobID JobArrayID UserID State Reason PriorityLong Partition EligibleTime StartTime NodeList NumNodes tres-alloc
	tres-per-node tres-per-job ReqNodes Feature Reservation HetJobID RestartCnt Name Command admin_comment
	UserName Account QOS Cluster SubmitTime TimeLimit Dependency SchedNodes Comment`)

// Offer is what the node's agent publishes.
func (n Node) Offer(countsByGPU bool) share.Offer {
	offer := share.Offer{Version: 1, Driver: "580.65.06"}
	for i, taken := range n.Taken {
		gpu := share.GPUOffer{
			Type: "a100", Mode: share.Auto, Shards: 8, Watts: 400, Memory: share.Memory{Free: 80 * share.GiB, ContextReserve: 448 * share.MiB},
			UUID: gpuUUID(n.Name, i), Name: gpuName, Device: fmt.Sprint("/dev/nvidia", i), Bytes: 80 * share.GiB,
		}
		if !countsByGPU {
			gpu.Taken = new(max(taken, 0))
		}
		if n.SocketPerGPU {
			gpu.Cores = fmt.Sprintf("%d-%d", 8*i, 8*i+7)
		}
		if n.Guests != nil {
			gpu.Guest, offer.GuestRoom = &share.GuestOffer{Room: uint64(20+10*i) * share.GiB, Idle: 0.75}, share.HostRoom{Cores: 1, MiB: 4000}
		}
		offer.GPUs = append(offer.GPUs, gpu)
	}
	if n.Edit != nil {
		n.Edit(&offer)
	}
	return offer
}

func (n Node) record(countsByGPU bool) string {
	var whole, shared, counts []string
	shards, gpus := 0, len(n.Taken)
	for i, taken := range n.Taken {
		if counts, shards = append(counts, fmt.Sprintf("%d/8", max(taken, 0))), shards+max(taken, 0); taken < 0 {
			whole = append(whole, fmt.Sprint(i))
		} else if taken > 0 {
			shared = append(shared, fmt.Sprint(i))
		}
	}
	indices := func(list []string) string {
		return fmt.Sprintf("%d(IDX:%s)", len(list), cmp.Or(strings.Join(list, ","), "N/A"))
	}
	used := indices(shared)
	if countsByGPU {
		used = fmt.Sprintf("%d(%s)", shards, strings.Join(counts, ","))
	}
	if n.Guests != nil {
		var slots []string
		for i, taken := range n.Guests {
			if taken {
				slots = append(slots, fmt.Sprint(i))
			}
		}
		used += ",nic:idle:" + indices(slots)
	}
	sockets := 1
	if n.SocketPerGPU {
		sockets = gpus
	}
	extra, _ := json.Marshal(map[string]share.Offer{"cotenant": n.Offer(countsByGPU)})
	return fmt.Sprintf(`NodeName=%s Arch=x86_64 CoresPerSocket=%[13]d
   CPUAlloc=%[3]d CPUEfctv=%[2]d CPUTot=%[2]d CPULoad=1.00
   AvailableFeatures=(null)
   ActiveFeatures=(null)
   Gres=gpu:a100:%[4]d(S:0),shard:a100:%[2]d(S:0)
   GresDrain=N/A
   GresUsed=gpu:a100:%[5]s,shard:a100:%s
   NodeAddr=%[1]s NodeHostName=%[1]s Version=22.05.8
   OS=Linux 6.1.0 #1 SMP
   RealMemory=%[7]d AllocMem=%d FreeMem=1000 Sockets=%[14]d Boards=1
   State=%[9]s ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A
   Partitions=%s
   BootTime=1 SlurmdStartTime=1
   CfgTRES=cpu=%[2]d,gres/gpu=%[4]d,gres/shard=%[2]d
   AllocTRES=cpu=%[3]d,gres/shard=%[11]d
   Extra=%s

`, n.Name, 8*gpus, shards+n.CPUs, gpus, indices(whole), used, 64000*gpus, 8000*shards+n.MiB, cmp.Or(n.State, "MIXED"), cmp.Or(n.Partition, "gpu"), shards, extra, 8*gpus/sockets, sockets)
}

// Slurm makes scontrol and squeue show the cluster. Unless it is to find one job in any state, squeue shows them all.
// Each call adds a line to the file "calls".
func (h *Host) Slurm(c Cluster) {
	var nodes, queue, config strings.Builder
	for _, node := range c.Nodes {
		nodes.WriteString(node.record(c.CountsByGPU))
	}
	for _, job := range c.Jobs {
		for _, column := range columns {
			queue.WriteString(cmp.Or(job[column], jobDefaults[column], Job{"JobArrayID": job["JobID"]}[column], "(null)") + "|")
		}
		queue.WriteString("\n")
	}
	settings := map[string]string{"SelectTypeParameters": "CR_CORE_MEMORY", "JobSubmitPlugins": "lua", "SchedulerType": "sched/backfill", "DefMemPerCPU": "1000"}
	maps.Copy(settings, c.Settings)
	for name, value := range settings {
		fmt.Fprintf(&config, "%s = %s\n", name, value)
	}
	partitions := slices.Concat([]string{"PartitionName=gpu Default=YES State=UP DefaultTime=NONE MaxTime=UNLIMITED"}, c.Partitions)
	for name, text := range map[string]string{
		"node": nodes.String(), "queue": queue.String(), "config": config.String(), "partition": strings.Join(partitions, "\n"),
		"reservation": c.Reservations, "assoc_mgr": c.AssocMgr, "calls": "",
	} {
		h.Write(name, text)
	}
	start := "#!/bin/sh\ncd " + h.SlurmBinDir + "\necho \"$0 $*\" >> calls\n"
	h.Write("scontrol", start+`while [ "$1" != show ]; do shift; done; cat "$2"`)
	h.Write("sacctmgr", start+`case "$*" in *withassoc*) echo 'physics|physics||normal' ;; esac`)
	h.Write("squeue", start+`for last; do :; done
case $last in --Format=*) ;; *) exit ;; esac
delimiter=${last##*:} id='[0-9]*'
[ "$1" != --states=all ] || id=${2#--jobs=}
[ "$last" = "--Format=`+strings.Join(columns, ":$delimiter,")+`:$delimiter" ] && sed "/^$id|/!d; s/|/$delimiter/g" queue`)
}

// BusyCluster has nodes of 8 GPUs, on which four fifths of the jobs run, each with its figures. The others wait.
func BusyCluster(nodes, jobs int) Cluster {
	var c Cluster
	for n := range nodes {
		c.Nodes = append(c.Nodes, Node{Name: fmt.Sprint("n", n+1), Taken: make([]int, 8), Partition: fmt.Sprintf("gpu,p%d", n%8)})
	}
	for p := range 8 {
		c.Partitions = append(c.Partitions, fmt.Sprintf("PartitionName=p%d State=UP", p))
	}
	for i := range jobs {
		node, gpu, shards := &c.Nodes[i%nodes], i/nodes%8, 2+i%3
		if i >= jobs*4/5 || node.Taken[gpu]+shards > 8 {
			c.Jobs = append(c.Jobs, Job{"JobID": fmt.Sprint(i + 1), "tres-per-node": "gres:shard:8", "Reason": "Priority"})
			continue
		}
		node.Taken[gpu] += shards
		run := Run(Spec{ID: uint32(i + 1), Node: node.Name, GPU: gpu, Shards: shards, Length: time.Hour, Busy: float64(i%10) / 20, MemoryGiB: 9})
		run.Usage.Kernels = &share.Kernels{Launches: 3e6, LaunchRate: 900, Bursts: share.Histogram{10: 4000, 11: 90000}, Gaps: share.Histogram{14: 94000}}
		c.Jobs = append(c.Jobs, RunningJob(run, time.Minute))
	}
	return c
}

package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"cotenant/cmd/report"
	"cotenant/sandbox/cluster"
)

// fromLogin runs cotenant with --json in the shell's own settings, which on a site reach no agent.
func (r *rig) fromLogin(into any, command string) {
	r.t.Helper()
	must(r.t, json.Unmarshal([]byte(r.sh("cotenant %s --json 2>/dev/null", command)), into))
}

// occupy starts a job at once, and tells whether Slurm could.
func (r *rig) occupy(name, options string) (started bool) {
	r.sh(`(srun --immediate -J %s %s sh -c 'touch %[1]s.started; exec sleep 1000' || touch %[1]s.refused) >/dev/null 2>&1 </dev/null &`, name, options)
	r.await("Slurm's answer to "+options, func() bool { return r.sh("ls %s.* 2>/dev/null || true", name) != "" })
	return strings.HasSuffix(r.sh("ls %s.*", name), "started")
}

func TestALoginNodeSeesRunningJobsAsFarAsPrivateDataAllows(t *testing.T) {
	r := start(t, set("sample_interval=200ms"), func(o *cluster.Options) { o.Site, o.GPUs, o.NoCoscheduler = true, 1, true })
	began := time.Now()
	owner, other := r.as(alice), r.as(bob)
	r.sh("sacctmgr -i add account lab && sacctmgr -i add user proxy,daemon account=lab")
	job := owner.submit("--gres=shard:2 -J secret", "gpuload --gap=20ms alloc=1G touch=working busy-until=done")
	r.awaitFiles("working")
	other.occupy("sleeper", "--gres=shard:3")
	waiting := other.submit("--gres=shard:4", "true")

	var seen report.Report
	r.await("figures with a neighbour", func() bool {
		owner.fromLogin(&seen, "report "+job)
		return seen.Usage.Neighbours != nil && seen.Usage.Neighbours.Seconds > 0
	})
	if seen.AgeSeconds == nil || *seen.Busy == 0 || *seen.MemoryPeak != 1<<30 || len(seen.Neighbours.Jobs) > 0 {
		t.Errorf("the owner's report:\n%s", owner.sh("cotenant report %s", job))
	}
	r.await("the sleeper's figures", func() bool { return strings.Contains(r.sh("cotenant idle"), "sleeper") })
	r.want(r.sh("SLURM_JOB_ID=%s cotenant report", job), "sent them", "of daemon (sleeper)")
	r.want(owner.sh("cotenant status"), "secret", "62.5%", "1.0 GiB of 19.2 GiB", "Age")
	r.wantNot(other.sh("cotenant status --json; cotenant top; cotenant idle; cotenant avail; scontrol show node; cotenant report %s; true", job), "secret", "proxy", "cotenant-live")
	r.want(other.sh("cotenant explain %s", waiting), "the most that is free on one is 3", "--gpu-share=37.5%")

	// Each of the two jobs has an update at 5 s, and then whenever its age has doubled.
	if updates := r.callsOf("REQUEST_UPDATE_JOB"); updates < 2 || float64(updates) > 2*(1+math.Log2(time.Since(began).Seconds()/5)) {
		t.Errorf("slurmctld had %d updates in %v", updates, time.Since(began))
	}

	r.touch("done")
	r.finish(job, "COMPLETED")
	r.await("the summary in place of the live figures", func() bool {
		comment := r.sh("sacct -nXP -j %s -o AdminComment", job)
		return strings.Contains(comment, "cotenant1(") && !strings.Contains(comment, "cotenant-live")
	})
}

// make test-avail sets COTENANT_AVAIL_ROUNDS, and so runs every kind of cluster for longer.
func TestWhatAvailOffersStartsAndOneSizeMoreDoesNot(t *testing.T) {
	onlyIfThorough(t)
	t.Parallel()
	rounds, _ := strconv.Atoi(os.Getenv("COTENANT_AVAIL_ROUNDS"))
	kinds := map[string]func(*cluster.Options){"two sockets": func(o *cluster.Options) { o.Sockets, o.Threads, o.CPUs = 2, 2, 32 }}
	if rounds > 0 {
		kinds["site"] = func(o *cluster.Options) { o.Site, o.Nodes = true, 2 }
		kinds["mig"] = func(o *cluster.Options) { o.GPUs, o.Set = 1, []string{"mode=mig", "mig.srun_wait=0"} }
		kinds["defaults"] = slurmConf("DefCpuPerGPU=6", "DefMemPerGPU=5000")
		kinds["no filter"] = func(o *cluster.Options) { o.NoFilter = true }
		kinds["limits"] = func(o *cluster.Options) {
			o.Accounting, o.SlurmConf = true, []string{"AccountingStorageEnforce=limits"}
		}
	}
	for name, kind := range kinds {
		t.Run(name, func(t *testing.T) {
			r := start(t, kind, func(o *cluster.Options) { o.NoCoscheduler = true })
			if name == "limits" {
				r.sh("sacctmgr -i modify qos normal set MaxTRESPerUser=gres/shard=9 MaxTRESPerJob=gres/shard=6")
			}
			random, offered := rand.New(rand.NewPCG(1, uint64(len(name)))), 0
			for round := range cmp.Or(rounds, 4) {
				r.changeTheLoad(random, fmt.Sprint("load", round))
				count, faults := r.checkAvail()
				if len(faults) > 0 { // A busy node's offer can be 5 s old, and nothing in Slurm need show it.
					t.Log("asking again")
					time.Sleep(6 * time.Second)
					count, faults = r.checkAvail()
				}
				for _, fault := range faults {
					t.Error(fault)
				}
				offered += count
			}
			if t.Logf("%d offers started", offered); offered == 0 {
				t.Error("nothing was ever offered")
			}
		})
	}
}

// changeTheLoad starts a job of a random size, or ends one.
func (r *rig) changeTheLoad(random *rand.Rand, name string) {
	shards := fmt.Sprint("--gres=shard:", 1+random.IntN(6))
	kinds := []string{shards, shards, shards, shards + " -c 1 --mem=100", shards + " -c 7", shards + " --mem=7000", "--gres=gpu:1", "-c 5"}
	running := strings.Fields(r.sh("squeue -h -t running -o %i"))
	if (len(running) > 1 && random.IntN(3) == 0 || !r.occupy(name, kinds[random.IntN(len(kinds))])) && len(running) > 0 {
		r.sh("scancel %s", running[random.IntN(len(running))])
	}
}

// checkAvail tries what is offered, and one shard more. It counts the offers.
func (r *rig) checkAvail() (offered int, faults []string) {
	type choice struct{ Option string }
	var avail struct {
		Notes      []string
		Partitions []struct {
			Types []struct {
				choice
				Largest float64  `json:"largest_share"`
				Whole   string   `json:"whole_gpu_option"`
				Larger  []choice `json:"larger_shares"`
			} `json:"gpu_types"`
		}
	}
	const givenOutTwice, cautious = "a GPU that has shares", "surely free beside their GPU"
	settle := func() {
		r.await("the nodes' word on the last job", func() bool {
			if r.sh("squeue -h -t completing") != "" {
				return false
			}
			avail.Partitions = nil
			r.fromLogin(&avail, "avail")
			return !slices.ContainsFunc(avail.Notes, func(note string) bool {
				return !strings.Contains(note, givenOutTwice) && !strings.Contains(note, cautious)
			})
		})
	}
	starts := func(options string) bool {
		_, err := r.try("srun --immediate %s true", options)
		r.await("the trial's end", func() bool { return r.sh("squeue -h -n true") == "" })
		return err == nil
	}
	settle()
	room, state := avail.Partitions[0].Types[0], r.sh("cotenant avail; cotenant status; scontrol show node | grep AllocTRES")
	for _, c := range append(room.Larger, room.choice, choice{room.Whole}) {
		// The trial of a share that has just ended is enough to make older releases forget a GPU's other shares.
		if c.Option == "" || c.Option == room.Whole && strings.Contains(r.sh("cotenant avail"), givenOutTwice) {
			continue
		}
		if offered++; !starts(c.Option) {
			faults = append(faults, c.Option+" did not start:\n"+state)
		}
	}
	if more := fmt.Sprintf("--gres=shard:%.0f", room.Largest*8+1); room.Largest < 1 && !strings.Contains(state, cautious) && starts(more) {
		faults = append(faults, more+" started too:\n"+state)
	}
	if room.Whole == "" && starts("--gres=gpu:1") {
		faults = append(faults, "a whole GPU started too:\n"+state)
	}
	return offered, faults
}

func TestALoginNodeSeesGuests(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests, func(o *cluster.Options) { o.Site = true })
	owner := r.submit("--gres=gpu:1", "gpuload alloc=30G touch=up wait=done")
	r.awaitFiles("up")
	r.await("a place for a guest", func() bool { return strings.Contains(r.sh("cotenant avail"), "--gpu-guest=") })
	guest := r.guest()
	waiting := r.submit("--gpu-guest=5G", "true")
	r.want(r.sh("cotenant avail; cotenant explain %s", waiting), "has 1 guest, and no place", "it is a guest, and no GPU")
	r.await("both jobs' figures", func() bool {
		status := r.sh("cotenant status")
		return strings.Contains(status, "job "+guest+", a guest, has gained") && strings.Contains(status, "job "+owner+" has had guests")
	})
	r.want(r.reportText(guest), "time that others held and left idle")
	r.want(r.reportText(owner), "Guests used the job's idle GPU time")
}

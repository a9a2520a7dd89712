package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
)

// guestCases run jobs through a private Slurm and the real agent. They run only when they are named.
var guestCases = []benchCase{
	{"guest-slowdown", (*bench).guestSlowdown},
	{"guest-part", (*bench).guestPart},
	{"guest-memory", (*bench).guestMemory},
}

var guestKernels = []time.Duration{100 * us, 2 * time.Millisecond}

// startGuest returns once the guest saturates the GPU. It would queue 100 ms of work at a time.
func (s *site) startGuest(kernel time.Duration) (id string, pid int) {
	id = s.submit("--gpu-guest=10G", fmt.Sprintf("gpuload --json --kernel=%dus --burst=100ms info busy=1ms touch=$SLURM_JOB_ID.up busy-until=never", kernel/us))
	s.awaitFile(id + ".up")
	var info struct{ PID int }
	if s.err == nil {
		s.err = json.NewDecoder(strings.NewReader(s.read(id + ".out"))).Decode(&info)
	}
	return id, info.PID
}

// beside runs an owner's phases. It gives the lines of their results, and the part of that time in which a process's kernels ran.
func (s *site) beside(pid int, options, phases string) (results []loadResult, part float64) {
	owner := s.submit("--gres=gpu:1 "+options, "gpuload --json touch=$SLURM_JOB_ID.up "+phases+" touch=$SLURM_JOB_ID.down")
	s.awaitFile(owner + ".up")
	began, before := time.Now(), s.workOf(pid)
	s.awaitFile(owner + ".down")
	part = (s.workOf(pid) - before).Seconds() / time.Since(began).Seconds()
	s.awaitEnd(owner)
	for line := range strings.Lines(s.read(owner + ".out")) {
		var result loadResult
		if json.Unmarshal([]byte(line), &result) == nil && result.Wall > 0 {
			results = append(results, result)
		}
	}
	if len(results) == 0 {
		s.fail("the owner printed no result: %s", s.read(owner+".out"))
		return []loadResult{{}}, 0
	}
	return results, part
}

type loadResult struct {
	Wall  float64 `json:"wall_s"`
	Share float64 `json:"share"`
}

// dismiss ends a guest, which must have been there all along.
func (s *site) dismiss(guest string) {
	if state := s.run("squeue", "--noheader", "--jobs="+guest, "--Format=State:|,RestartCnt:"); state != "RUNNING|0" {
		s.fail("the guest did not stay (%s): %s", state, s.read(guest+".out"))
	}
	s.run("scancel", guest)
	s.awaitEnd(guest)
}

// guestSlowdown compares an owner beside a guest with one that has neither a guest nor the interposer.
func (b *bench) guestSlowdown() error {
	timelines, err := b.load()
	if err != nil {
		return err
	}
	for _, cost := range switchCosts {
		err := b.onSite(1, cost, func(s *site) {
			for _, t := range timelines {
				if s.err == nil {
					b.slowdownBesideGuests(s, t, cost)
				}
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) slowdownBesideGuests(s *site, t timeline, cost time.Duration) {
	file, _ := filepath.Abs(filepath.Join(b.timelines, t.name+".csv"))
	// A round is whole passes, of a second or more. The median round leaves out a disturbance of the host.
	rounds := max(int(5*b.scale), 1)
	phases := fmt.Sprintf("--repeat=%d", time.Second/t.length()+1) + strings.Repeat(" replay="+file, rounds)
	median := func(results []loadResult) float64 {
		slices.SortFunc(results, func(a, b loadResult) int { return int(1e6 * (a.Wall - b.Wall)) })
		return results[len(results)/2].Wall
	}
	alone, _ := s.beside(0, "--gpu-alone", phases)
	for _, kernel := range guestKernels {
		guest, pid := s.startGuest(kernel)
		shared, part := s.beside(pid, "", phases)
		if s.dismiss(guest); s.err == nil {
			slowdown := median(shared)/median(alone) - 1
			b.target("emulated", fmt.Sprintf("slowdown of %s: kernels %v, switches %v", t.name, kernel, cost),
				fmt.Sprintf("%s; guest got %s", percent(slowdown), percent(part)), "at most 3%", slowdown <= 0.03)
		}
	}
}

func (b *bench) guestPart() error {
	phases := fmt.Sprintf("--burst=300ms --gap=700ms busy=%dms", b.scaled(10*time.Second).Milliseconds())
	for _, cost := range switchCosts {
		err := b.onSite(1, cost, func(s *site) {
			alone, _ := s.beside(0, "--gpu-alone", phases)
			for _, kernel := range guestKernels {
				guest, pid := s.startGuest(kernel)
				shared, part := s.beside(pid, "", phases)
				if s.dismiss(guest); s.err == nil {
					b.target("emulated", fmt.Sprintf("guest's part beside 300 ms a second: kernels %v, switches %v", kernel, cost),
						fmt.Sprintf("%s; owner lost %s", percent(part), percent(alone[0].Share/shared[0].Share-1)), "at least 60%", part >= 0.6)
				}
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

const (
	gpusAtOnce = 10
	// The agent is alive, is killed just before the owners ask, is alive, or is killed while they wait.
	killedBefore, killedDuring, fatesOfAgent = 1, 3, 4
)

// guestMemory has owners ask for all that a GPU of their own has free, in one allocation.
func (b *bench) guestMemory() error {
	return b.onSite(gpusAtOnce, dearSwitch, func(s *site) {
		var alone struct {
			Free uint64 `json:"free_bytes"`
		}
		if text := s.run("srun", "--gres=gpu:1", "--gpu-alone", "gpuload", "--json", "info"); json.NewDecoder(strings.NewReader(text)).Decode(&alone) != nil {
			s.fail("no size in %q", text)
		}
		alone.Free -= alone.Free % (2 * share.MiB) // The driver rounds sizes up to that.
		s.run("srun", "--gres=gpu:1", "--gpu-alone", "gpuload", fmt.Sprint("alloc=", alone.Free))
		waits, trials, refused, lost := map[string][]time.Duration{}, 0, 0, 0
		for round := 0; round < max(int(20*b.scale), 1) && s.err == nil; round++ {
			fate := round % fatesOfAgent
			kind := map[bool]string{false: "the agent alive", true: "the agent killed"}[fate == killedBefore || fate == killedDuring]
			served, requeued := s.takeAllMemory(fmt.Sprint("round", round), alone.Free, fate)
			waits[kind] = append(waits[kind], served...)
			trials, refused, lost = trials+gpusAtOnce, refused+gpusAtOnce-len(served), lost+gpusAtOnce-requeued
		}
		if s.err != nil {
			return
		}
		b.target("emulated", "owners refused all of their memory", fmt.Sprintf("%d of %d", refused, trials), "none", refused == 0)
		b.target("emulated", "guests that were not requeued", fmt.Sprintf("%d of %d", lost, trials), "none", lost == 0)
		for _, kind := range slices.Sorted(maps.Keys(waits)) {
			if sorted := slices.Sorted(slices.Values(waits[kind])); len(sorted) > 0 {
				longest := sorted[len(sorted)-1]
				b.target("emulated", fmt.Sprintf("longest wait of %d owners, with %s", len(sorted), kind),
					fmt.Sprintf("%.1f s; median %.1f s", longest.Seconds(), sorted[len(sorted)/2].Seconds()), "at most 10 s", longest <= 10*time.Second)
			}
		}
	})
}

// takeAllMemory runs one trial on each GPU. Every other guest ignores its warning. It gives the waits of the owners that were served.
func (s *site) takeAllMemory(round string, bytes uint64, fate int) (waits []time.Duration, requeued int) {
	var guests, owners []string
	for i := range gpusAtOnce {
		deaf := strings.Repeat("trap '' TERM; ", i%2)
		guests = append(guests, s.submit("--gpu-guest=41G", deaf+"gpuload --kernel=2ms --gap=20ms alloc=40G touch=$SLURM_JOB_ID.up busy-until=never"))
	}
	for _, guest := range guests {
		s.awaitFile(guest + ".up")
	}
	for range gpusAtOnce {
		owners = append(owners, s.submit("--gres=gpu:1", fmt.Sprintf(
			"gpuload touch=$SLURM_JOB_ID.up wait=%s touch=$SLURM_JOB_ID.asks alloc=%d touch=$SLURM_JOB_ID.has busy=1ms", round, bytes)))
	}
	for _, owner := range owners {
		s.awaitFile(owner + ".up")
	}
	if fate == killedBefore {
		s.check(s.KillAgents())
	}
	s.touch(round)
	if fate == killedDuring {
		s.awaitFile(owners[0] + ".asks")
		s.check(s.KillAgents())
	}
	for _, owner := range owners {
		s.awaitEnd(owner)
		if has := s.touchedAt(owner + ".has"); !has.IsZero() {
			waits = append(waits, has.Sub(s.touchedAt(owner+".asks")))
		}
	}
	if fate == killedBefore || fate == killedDuring {
		s.check(s.StartAgents(s.ctx))
	}
	for _, guest := range guests {
		restarts := func() string {
			return s.run("squeue", "--noheader", "--states=all", "--jobs="+guest, "--Format=RestartCnt:")
		}
		if await(func() bool { return restarts() != "0" }) == nil {
			requeued++
		}
	}
	s.run("scancel", guests...)
	for _, guest := range guests {
		s.awaitEnd(guest)
	}
	return waits, requeued
}

// Bench measures time slicing and guests against their targets. Figures labelled "emulated" come from real
// processes on the emulated GPU; those labelled "simulated" from agent/timeslice/sim.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
	"cotenant/sandbox/bench/rig"
	"cotenant/sandbox/emu"
)

type bench struct {
	bin, timelines           string
	scale                    float64
	verbose                  bool
	missed                   int
	seeds, firstSeed, atOnce int
	onlySeeds                string
}

type benchCase struct {
	name string
	run  func(*bench) error
}

var cases = []benchCase{
	{"launch", (*bench).launchCost},
	{"alone", (*bench).alone},
	{"shares", (*bench).shares},
	{"greedy", (*bench).greedy},
	{"latency", (*bench).latency},
	{"meter", (*bench).metering},
	{"cpu", (*bench).schedulerCost},
	{"slowdown", (*bench).slowdown},
	{"simulated-pairs", (*bench).simulatedPairs},
	{"pairs", (*bench).pairs},
	{"collectives", (*bench).collectives},
	{"neighbours", (*bench).neighbours},
}

func main() {
	var names []string
	for _, c := range cases {
		names = append(names, c.name)
	}
	b := &bench{}
	only := flag.String("cases", strings.Join(names, ","), "the cases to run; there are also guest-slowdown, guest-part and guest-memory")
	flag.StringVar(&b.bin, "bin", "bin", "the folder that make fills")
	flag.StringVar(&b.timelines, "timelines", "../shared/data/kernel-timelines", "the folder of kernel timelines")
	flag.Float64Var(&b.scale, "scale", 1, "multiplies the length of timed runs; the targets are for 1")
	flag.BoolVar(&b.verbose, "v", false, "print every run")
	flag.IntVar(&b.seeds, "seeds", 200, "how many neighbours to generate")
	flag.IntVar(&b.firstSeed, "first-seed", 1, "the seed of the first")
	flag.StringVar(&b.onlySeeds, "only-seeds", "", "these seeds instead, separated by commas")
	flag.IntVar(&b.atOnce, "at-once", 4*runtime.NumCPU(), "how many of them may run at once, each on a GPU of its own")
	flag.Parse()

	raisePriority()
	for _, c := range guestCases {
		cases, names = append(cases, c), append(names, c.name)
	}
	for name := range strings.SplitSeq(*only, ",") {
		i := slices.Index(names, name)
		if i < 0 {
			fmt.Fprintf(os.Stderr, "bench: no case %q: choose from %s\n", name, strings.Join(names, ", "))
			os.Exit(2)
		}
		if err := cases[i].run(b); errors.Is(err, errNoTimelines) {
			fmt.Printf("skipped   %s: %v\n", name, err)
		} else if err != nil {
			fmt.Fprintf(os.Stderr, "bench: %s: %v\n", name, err)
			os.Exit(1)
		}
	}
	fmt.Printf("targets missed: %d\n", b.missed)
}

// raisePriority keeps other work on the machine out of the timings, where we are allowed to.
// Priority belongs to threads, and new threads and processes inherit it.
func raisePriority() {
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil {
			_ = unix.Setpriority(unix.PRIO_PROCESS, id, -15)
		}
	}
}

func (b *bench) target(label, what, figure, target string, met bool) {
	verdict := "met"
	if !met {
		verdict = "MISSED"
		b.missed++
	}
	fmt.Printf("%-9s %-62s %-24s target %s: %s\n", label, what, figure, target, verdict)
}

func note(label, what, figure string) { fmt.Printf("%-9s %-62s %s\n", label, what, figure) }

func (b *bench) scaled(length time.Duration) time.Duration {
	return time.Duration(float64(length) * b.scale)
}

// setup says how jobs are run. The zero value is cotenant's way.
type setup struct {
	bare       bool // no interposer and no scheduler
	mps        bool // jobs are capped at their shares, with no scheduler
	policy     timeslice.Policy
	switchCost time.Duration // cheapSwitch if 0
	fabric     string
}

// The cost of a switch between contexts is not known, and these are the ends of its plausible range.
const cheapSwitch, dearSwitch = 25 * us, 220 * us

var switchCosts = []time.Duration{cheapSwitch, dearSwitch}

func (b *bench) with(s setup, jobs []sim.Job, use func(*rig.Rig, []*rig.Job) error) (err error) {
	r, err := rig.NewWith(b.bin, rig.Options{Policy: s.policy, Fabric: s.fabric, Driver: emu.Settings{SwitchCost: cmp.Or(s.switchCost, cheapSwitch)}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Close()) }()
	r.Bare = s.bare
	if s.mps {
		if err := r.UseMPS(); err != nil {
			return err
		}
	} else if !s.bare {
		r.Schedule()
	}
	started := make([]*rig.Job, len(jobs))
	for i, job := range jobs {
		if started[i], err = r.Start(job); err != nil {
			return err
		}
	}
	return use(r, started)
}

// watch measures from the moment at which every job has launched something.
func (b *bench) watch(s setup, length time.Duration, jobs ...sim.Job) (uses []rig.Use, err error) {
	err = b.with(s, jobs, func(r *rig.Rig, started []*rig.Job) error {
		for _, job := range started {
			if err := await(func() bool { return job.Progress() > 0 }); err != nil {
				return err
			}
		}
		uses, err = r.Watch(b.scaled(length))
		return err
	})
	return uses, err
}

func await(done func() bool) error {
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("a job made no progress for a minute")
		}
	}
	return nil
}

package selftest

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

var guestChecks = []check{
	{"guests.idle-time", ourSlurm | twoContexts, checkGuestsTime,
		"Beside an owner that works 300 ms in each second, a guest with 2 ms kernels gets 60% of the GPU, and the owner keeps 97% of its speed."},
	{"guests.short-rests", ourSlurm | twoContexts, checkShortRests,
		"An owner that works 10 ms and rests 30 ms keeps 97% of its speed beside such a guest."},
	{"guests.memory", ourSlurm | twoContexts, checkGuestsMemory,
		"An owner sees a guest's memory as free, and gets it in one allocation within 10 s, while the guest is sent away."},
}

func asGuest(bytes uint64, argv []string) []string {
	size := fmt.Sprintf("--gpu-guest=%dM", bytes/share.MiB)
	return append([]string{"srun", "--quiet", "--job-name=" + jobName, "--ntasks=1", size, "sh", "-c", sayJob, "job"}, argv...)
}

func (t *trial) needGuests() error {
	gres, err := t.command(t.ctx, "sinfo", "--noheader", "--format=%G")
	if err == nil && !strings.Contains(gres, ":"+slurm.GuestType+":") {
		return skipped("it needs a sandbox whose policy has guests: true and guests_opt_out: true")
	}
	return err
}

// besideGuest judges the speed of an owner's program, and gives that of a saturating guest.
func (t *trial) besideGuest(program []string) (guestSpeed float64, err error) {
	if err := t.needGuests(); err != nil {
		return 0, err
	}
	alone, err := t.speedAlone(runner{argv: inJob(0, program, "--gpu-alone")})
	if err != nil {
		return 0, err
	}
	// Once that job has gone, the next owner can start, and the card takes guests again.
	owner, err := t.startReady(runner{argv: inJob(0, program)})
	if err != nil {
		return 0, err
	}
	guest, err := t.startReady(runner{argv: asGuest(2*share.GiB, t.bursts(10, 2*time.Millisecond, 0))})
	if err != nil {
		return 0, err
	}
	results, err := measure(t.window().Nanoseconds(), owner[0], guest[0])
	if err != nil {
		return 0, err
	}
	if t.Quick { // The window can pass while the guest is held.
		results[1].Speed = math.NaN()
	}
	return results[1].Speed, t.expect("the owner's speed", results[0].Speed/alone, 0.97, 1+slack)
}

func checkGuestsTime(t *trial) error {
	part, err := t.besideGuest(t.bursts(300, time.Millisecond, 700*time.Millisecond))
	if part == 0 && err != nil {
		return err
	}
	return errors.Join(err, t.expect("the guest's part", part, 0.6, 1))
}

func checkShortRests(t *trial) error {
	part, err := t.besideGuest(t.bursts(10, time.Millisecond, 30*time.Millisecond))
	if part > 0 {
		t.figure("the guest's part", 100*part, "%")
	}
	return err
}

func checkGuestsMemory(t *trial) error {
	if err := t.needGuests(); err != nil {
		return err
	}
	held, wanted := t.gpu.MemoryBytes/4, t.gpu.MemoryBytes*7/8
	owner, alone, err := t.startUntil("info", nil, inJob(0, t.gpuload("info", "wait="+untilStopped, "info", fmt.Sprint("alloc=", wanted), "busy=1ms")))
	if err != nil {
		return err
	}
	guest, _, err := t.startUntil("busy", nil, asGuest(held+share.GiB, t.gpuload(fmt.Sprint("alloc=", held), "idle=1s", "busy=1ms", "busy-until="+untilStopped)))
	if err != nil {
		return err
	}
	owner.letGo()
	beside, err := owner.await("info")
	if err != nil {
		return err
	}
	asked := time.Now()
	if _, err := owner.await("alloc"); err != nil {
		return err
	}
	waited, missing := time.Since(asked), int64(alone.FreeBytes-beside.FreeBytes)/int64(share.MiB)
	t.figure("waited", waited.Seconds(), "s")
	t.figure("less free memory shown beside the guest", float64(missing), "MiB")
	switch {
	case waited > 10*time.Second:
		return fmt.Errorf("the owner waited %v for its memory", waited.Round(time.Second))
	case max(missing, -missing) > int64(fillShort/share.MiB):
		return fmt.Errorf("beside a guest the owner is shown %d MiB less free memory than alone: see nvml.processes", missing)
	case !t.eventually(guest.hasEnded) || !guest.said(share.MemoryTaken.Why()):
		return errors.New("the guest was not sent away, or not told why")
	}
	return owner.wait()
}

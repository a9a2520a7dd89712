package selftest

import (
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
)

// fillShort is how far below its limit a job may be stopped: its context may be larger than the reserve.
const fillShort = 384 * share.MiB

var jobChecks = []check{
	{"jobs.whole-gpu", ourSlurm, checkWholeGPU,
		"A job with a whole GPU sees all of it, and gets no interposer."},
	{"jobs.cap", ourSlurm, func(t *trial) error { return t.jobCap(share.Timeslice) },
		"A job with a quarter sees its limit as the GPU's size, can fill it, and is then refused and told why."},
	{"jobs.full-card", ourSlurm | twoContexts, checkFullCard,
		"Four jobs with a quarter each can all fill their limits at once, and none is killed."},
	{"jobs.watchdog", ourSlurm | twoContexts, checkWatchdog,
		"A job that drops the interposer and passes its limit is killed, and its neighbour runs on."},
	{"jobs.nvidia-smi", ourSlurm | twoContexts, checkSMI,
		"In a job, nvidia-smi gives the share as the GPU's size, and the job's own use."},
	{"jobs.shares", ourSlurm | twoContexts, checkGreedy,
		"A job with three quarters keeps that part of its speed, within 5 points, beside a quarter that runs three busy processes."},
	{"jobs.latency", ourSlurm | twoContexts, checkLatency,
		"5 ms requests, 45 ms apart, take at most 15 ms at the median on half a GPU, beside eight busy processes on the other half."},
	{"jobs.limit", ourSlurm, checkJobLimit,
		"A lone job with a quarter runs at full speed, or at half with --gpu-limit=50%, within 5 points."},
	{"jobs.report", ourSlurm, checkReport,
		"A job's report has its launches, its busy time within 15%, and its peak of memory."},
	{"jobs.mps-cap", ourSlurm | mpsControl, func(t *trial) error { return t.jobCap(share.MPS) },
		"Under MPS a job with a quarter has a quarter of the SMs, can fill its limit, and is then refused and told why."},
	{"jobs.mps-overlap", ourSlurm | mpsControl, checkJobOverlap,
		"Two MPS jobs with half each run side by side, at 85% of their speed alone or better."},
}

var stockChecks = []check{
	{"stock.cap", stockSlurm, checkStockCap,
		"For comparison: what a job with a quarter of the shards can allocate without cotenant."},
	{"stock.shares", stockSlurm | twoContexts, checkGreedy,
		"For comparison: jobs.shares without cotenant."},
	{"stock.latency", stockSlurm | twoContexts, checkLatency,
		"For comparison: jobs.latency without cotenant."},
	{"stock.training", stockSlurm | twoContexts | pyTorch, checkTrainingShares,
		"For comparison: training.shares without cotenant."},
}

// expectOfCotenant judges a speed, unless it is that of stock Slurm.
func (t *trial) expectOfCotenant(name string, got, aim float64) error {
	if t.needs&stockSlurm == 0 {
		return t.expect(name, got, aim-slack, aim+slack)
	}
	t.figure(name, 100*got, "%")
	t.observe("stock Slurm only counts shards")
	return nil
}

func checkWholeGPU(t *trial) error {
	untouched := append([]string{"sh", "-c", `! env | grep -e ^COTENANT_METER -e ^LD_PRELOAD && exec "$@"`, "sh"}, t.gpuload("busy=10ms", "info")...)
	info, err := t.ask("info", nil, inJob(0, untouched))
	if err != nil {
		return err
	}
	t.size("size", info.TotalBytes)
	if info.UUID != t.gpu.UUID || info.TotalBytes < t.gpu.MemoryBytes*9/10 {
		return fmt.Errorf("the job has %d of %d MiB, and is on the GPU under test: %t",
			info.TotalBytes/share.MiB, t.gpu.MemoryBytes/share.MiB, info.UUID == t.gpu.UUID)
	}
	return nil
}

func (t *trial) jobCap(mode share.Mode) error {
	job, info, err := t.startUntil("info", nil, inJob(2, t.gpuload("info", "fill", "alloc=1G"), "--gpu-mode="+string(mode)))
	if err != nil {
		return err
	}
	filled, err := job.await("fill")
	if err != nil {
		return err
	}
	if job.wait() == nil {
		return errors.New("the job allocated 1 GiB more when it was full")
	}
	if !job.said("cotenant: out of GPU memory") {
		return errors.New("the job was refused, but not told why")
	}
	if mode == share.MPS {
		whole, err := t.ask("info", nil, t.gpuload("info"))
		if t.figure("SMs", float64(info.SMs), fmt.Sprint("of ", whole.SMs)); err != nil || info.SMs > whole.SMs/4+smGroup {
			return errors.Join(err, fmt.Errorf("the job has %d of %d SMs", info.SMs, whole.SMs))
		}
	}
	return errors.Join(t.nearLimit(job, "size shown", info.TotalBytes, 0), t.nearLimit(job, "allocated", filled.Bytes, fillShort))
}

func checkStockCap(t *trial) error {
	filled, err := t.ask("fill", nil, inJob(2, t.gpuload("fill=256M")))
	if err != nil {
		return err
	}
	t.figure("allocated", float64(filled.Bytes/share.MiB), fmt.Sprintf("of the GPU's %d MiB", t.gpu.MemoryBytes/share.MiB))
	t.observe("stock Slurm only counts shards")
	return nil
}

func checkFullCard(t *trial) error {
	jobs, err := t.startAll(slices.Repeat([]runner{{argv: inJob(2, t.gpuload("fill", "wait="+untilStopped, "busy=1ms"))}}, shards/2))
	if err != nil {
		return err
	}
	var problems []error
	for _, job := range jobs {
		filled, err := job.await("fill")
		if err != nil {
			return err
		}
		problems = append(problems, t.nearLimit(job, "allocated", filled.Bytes, fillShort))
	}
	time.Sleep(t.Config.Memory.WatchdogGrace + 2*t.Config.SampleInterval)
	for _, job := range jobs {
		problems = append(problems, job.stop())
	}
	return errors.Join(problems...)
}

func checkWatchdog(t *trial) error {
	neighbour, _, err := t.startUntil("busy", nil, inJob(2, t.gpuload("busy=1ms", "busy-until="+untilStopped, "busy=1ms")))
	if err != nil {
		return err
	}
	tooMuch := t.gpuload(fmt.Sprint("alloc=", t.gpu.MemoryBytes/2), "wait="+untilStopped)
	offender, _, err := t.startUntil("alloc", nil, inJob(1, append([]string{"env", "-u", "LD_PRELOAD"}, tooMuch...)))
	if err != nil {
		return err
	}
	began := time.Now()
	if !t.eventually(offender.hasEnded) {
		return fmt.Errorf("a job with an eighth held half of the GPU's memory for %v: see nvml.processes", settleLimit)
	}
	t.figure("killed after", time.Since(began).Seconds(), "s")
	report, err := t.finalReportOf(offender)
	if err == nil && !slices.ContainsFunc(report.Notes, func(note jobNote) bool { return note.Kind == share.NoteWatchdog }) {
		err = errors.New("the job ended, but its report does not name the watchdog")
	}
	return errors.Join(err, neighbour.stop())
}

// askSMI runs a program, and gives nvidia-smi's answer as a result once that program has touched $0.
const askSMI = `"$@" & until [ -e "$0" ]; do sleep 0.1; done; nvidia-smi
nvidia-smi --query-gpu=uuid,memory.total,memory.used --format=csv,noheader,nounits | tr -d , | while read -r uuid total used; do
	echo "{\"phase\":\"$uuid\",\"total_bytes\":$((total << 20)),\"bytes\":$((used << 20))}"
done
touch "$0.asked"; wait`

func checkSMI(t *trial) error {
	if _, err := exec.LookPath("nvidia-smi"); err != nil {
		return skipped("nvidia-smi is not installed, or not on PATH")
	}
	if _, _, err := t.startUntil("alloc", nil, inJob(4, t.gpuload("alloc=4G", "wait="+untilStopped))); err != nil {
		return err
	}
	const held, largestContext = share.GiB, share.GiB
	holding := untilStopped + ".held"
	program := t.gpuload(fmt.Sprint("alloc=", held), "touch="+holding, "wait="+holding+".asked")
	job, shown, err := t.startUntil(t.gpu.UUID, nil, inJob(2, append([]string{"sh", "-c", askSMI, holding}, program...)))
	if err != nil {
		return err
	}
	t.size("used, holding 1024 beside 4096", shown.Bytes)
	limit, err := t.limitOf(job)
	t.figure("size shown", float64(shown.TotalBytes/share.MiB), fmt.Sprintf("MiB for a limit of %d", limit/share.MiB))
	switch {
	case err != nil:
		return err
	case shown.TotalBytes+share.MiB < limit || shown.TotalBytes > limit+largestContext:
		return fmt.Errorf("nvidia-smi shows %d MiB in a job whose limit is %d", shown.TotalBytes/share.MiB, limit/share.MiB)
	case shown.Bytes < held || shown.Bytes > held+largestContext:
		return fmt.Errorf("nvidia-smi shows %d MiB used in a job that holds 1024", shown.Bytes/share.MiB)
	}
	return nil
}

// startGreedy starts a job of several busy processes, and returns when all are at work.
func (t *trial) startGreedy(shards, processes int, kernel time.Duration) (*process, error) {
	script := strings.Repeat(`"$@" & `, processes-1) + `"$@" && wait`
	program := t.gpuload(fmt.Sprintf("--kernel=%dus", kernel.Microseconds()), "--burst=50ms", "busy=1ms", "busy-until="+untilStopped)
	greedy, err := t.start(nil, inJob(shards, append([]string{"sh", "-c", script, "sh"}, program...)))
	for i := 0; i < processes && err == nil; i++ {
		_, err = greedy.await("busy")
	}
	return greedy, err
}

func checkGreedy(t *trial) error {
	owner := runner{argv: inJob(6, t.saturating())}
	alone, err := t.speedAlone(owner)
	if err != nil {
		return err
	}
	greedy, err := t.startGreedy(2, 3, 5*time.Millisecond)
	if err != nil {
		return err
	}
	beside, err := t.speedAlone(owner)
	if err != nil {
		return err
	}
	return errors.Join(t.expectOfCotenant("speed with three quarters", beside/alone, 0.75), greedy.stop())
}

func checkLatency(t *trial) error {
	const request = 5 * time.Millisecond
	greedy, err := t.startGreedy(4, 8, 2*time.Millisecond)
	if err != nil {
		return err
	}
	results, err := t.race(runner{argv: inJob(4, t.bursts(1, request, 9*request))})
	if err != nil {
		return err
	}
	t.figure("median", results[0].Ns/1e6, "ms")
	t.figure("99th percentile", results[0].SlowNs/1e6, "ms")
	if t.needs&stockSlurm != 0 {
		t.observe("stock Slurm only counts shards")
		return greedy.stop()
	}
	return errors.Join(t.expect("speed of the median request", float64(request)/results[0].Ns, 1.0/3, 1), greedy.stop())
}

func checkJobLimit(t *trial) error {
	var speeds []float64
	for _, argv := range [][]string{inJob(0, t.saturating()), inJob(2, t.saturating()), inJob(2, t.saturating(), "--gpu-limit=50%")} {
		speed, err := t.speedAlone(runner{argv: argv})
		if err != nil {
			return err
		}
		speeds = append(speeds, speed)
	}
	return errors.Join(t.expectOfCotenant("speed with no limit", speeds[1]/speeds[0], 1), t.expectOfCotenant("speed with a limit of half", speeds[2]/speeds[0], 0.5))
}

func checkReport(t *trial) error {
	const held = 2 * share.GiB
	job, load, err := t.startUntil("busy", nil, inJob(2, t.gpuload("--gap=5ms", fmt.Sprint("alloc=", held), "busy=3s")))
	if err != nil {
		return err
	}
	if err := job.wait(); err != nil {
		return err
	}
	report, err := t.finalReportOf(job)
	if err != nil {
		return err
	}
	text, err := t.command(t.ctx, "cotenant", "report", fmt.Sprint(job.job.Load()))
	for line := range strings.Lines(text) {
		t.raw("%s", line)
	}
	switch kernels := report.Usage.Kernels; {
	case err != nil:
		return err
	case report.State != "COMPLETED" || kernels == nil || kernels.Launches != load.Kernels:
		return fmt.Errorf("a job that completed %d kernels is reported as %s with %+v", load.Kernels, report.State, kernels)
	case report.PeakBytes == nil || *report.PeakBytes < held || *report.PeakBytes > held+fillShort:
		return errors.New("the report's peak of memory is not the 2 GiB that the job held")
	default:
		t.size("peak", *report.PeakBytes)
		return t.expect("reported over true busy time", kernels.BusySeconds/load.KernelSeconds, 0.85, 1.15)
	}
}

func checkJobOverlap(t *trial) error {
	return t.overlap(runner{argv: inJob(4, t.saturating(), "--gpu-mode=mps")})
}

package selftest

import (
	"errors"
	"fmt"
	"slices"

	"cotenant/agent/share"
)

const trainTorch = "train_torch.py"

var trainingChecks = []check{
	{"training.allocators", ourSlurm | twoContexts | pyTorch, checkAllocators,
		"With each of its allocators, PyTorch sees the share, fills it to within 1 GiB, gets OutOfMemoryError, and then trains."},
	{"training.torch", ourSlurm | twoContexts | pyTorch, func(t *trial) error { return t.trainingCost(trainTorch, "mlp", "cnn", "transformer") },
		"PyTorch trains under the interposer at 90% of its speed without it, or better."},
	{"training.shares", ourSlurm | twoContexts | pyTorch, checkTrainingShares,
		"Two PyTorch jobs that train a transformer with 25% and 75% run at that part of their speed alone, within 5 points."},
	{"training.jax", ourSlurm | twoContexts | jax, func(t *trial) error { return t.trainingCost(jaxFramework.script, "narrow", "wide") },
		"JAX trains under the interposer at 90% of its speed without it, or better."},
}

func checkAllocators(t *trial) error {
	var runners []runner
	for _, allocator := range torchAllocators {
		runners = append(runners, runner{environment{"PYTORCH_CUDA_ALLOC_CONF": allocator}, inJob(1, t.python(trainTorch, "recover"))})
	}
	jobs, err := t.startAll(runners)
	if err != nil {
		return err
	}
	var problems []error
	for i, job := range jobs {
		result, err := job.await("recover")
		if err == nil {
			err = errors.Join(t.nearLimit(job, torchAllocators[i], result.Bytes, share.GiB), job.wait())
		}
		if err == nil && i == 0 {
			err = t.nearLimit(job, "size shown", result.TotalBytes, 0)
		}
		if err != nil {
			problems = append(problems, fmt.Errorf("with %s: %w", torchAllocators[i], err))
		}
	}
	return errors.Join(problems...)
}

// trainingCost has two jobs take turns, one without the interposer, so that a drift of the GPU's clock falls on both.
func (t *trial) trainingCost(script string, models ...string) error {
	program := append([]string{"env", noPreallocation}, t.python(script, models...)...)
	jobs, err := t.startReady(runner{argv: inJob(4, program, "--gpu-interposer=off")}, runner{argv: inJob(4, program)})
	if err != nil {
		return err
	}
	var problems []error
	for _, model := range models {
		var speeds [2][]float64
		for range t.repeats(3) {
			for side, job := range jobs {
				results, err := measure(fmt.Sprint((t.window()/4).Nanoseconds(), " ", model), job)
				if err != nil {
					return err
				}
				speeds[side] = append(speeds[side], results[0].Speed)
			}
		}
		bare, interposed := slices.Max(speeds[0]), slices.Max(speeds[1])
		t.figure(model+" without", bare, "steps/s")
		problems = append(problems, t.expect(model+" with, over without", interposed/bare, 0.9, 1.25))
	}
	for side, job := range jobs {
		problems = append(problems, job.stop())
		report, err := t.finalReportOf(job)
		if metered := report.Usage.Kernels != nil && report.Usage.Kernels.Launches > 0; err == nil && metered != (side == 1) {
			err = errors.New("the interposer must meter one of the two jobs: is interposer.job_may_disable set?")
		}
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}

func checkTrainingShares(t *trial) error {
	program := t.python(trainTorch, "transformer")
	jobs, err := t.startReady(runner{argv: inJob(2, program)}, runner{argv: inJob(6, program)})
	if err != nil {
		return err
	}
	alone, err := measure(t.window().Nanoseconds(), jobs[1])
	if err != nil {
		return err
	}
	both, err := measure(t.window().Nanoseconds(), jobs...)
	if err != nil {
		return err
	}
	t.figure("alone", alone[0].Speed, "steps/s")
	return errors.Join(
		t.expectOfCotenant("speed with a quarter", both[0].Speed/alone[0].Speed, 0.25),
		t.expectOfCotenant("speed with three quarters", both[1].Speed/alone[0].Speed, 0.75))
}

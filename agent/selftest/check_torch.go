package selftest

import (
	"errors"
	"fmt"

	"cotenant/agent/meter"
	"cotenant/agent/share"
)

var torchAllocators = []string{"backend:native", "expandable_segments:True", "backend:cudaMallocAsync"}

var torchChecks = []check{
	{"torch.context", pyTorch, func(t *trial) error { return t.judgeContext("hold", t.torch("hold")) },
		"What PyTorch holds outside its allocator, after a matrix product and a convolution, fits in memory.context_reserve."},
	{"torch.cap", pyTorch, checkTorchCap,
		"With each of its allocators, PyTorch can fill most of a 2 GiB cap and then gets an out-of-memory error."},
	{"torch.graphs", pyTorch, checkTorchGraphs,
		"PyTorch captures and replays a graph under the interposer, with the right result."},
	{"torch.cost", pyTorch, func(t *trial) error { return t.launchCost(t.torch("launches"), t.repeats(2)) },
		"The interposer adds little to PyTorch's smallest operation."},
	{"torch.shares", pyTorch | twoContexts, func(t *trial) error { return t.shares(t.torch("load"), t.torch("load")) },
		"Two PyTorch jobs of matrix products with 25% and 75% run at that part of their speed alone, within 5 points."},
}

func (t *trial) torch(command string) []string { return t.python(torchFramework.script, command) }

func checkTorchCap(t *trial) error {
	const limit = 2 * share.GiB
	var problems []error
	for _, allocator := range torchAllocators {
		_, env, err := t.newJob(meter.Settings{MemoryLimit: limit})
		if err != nil {
			return err
		}
		env["PYTORCH_CUDA_ALLOC_CONF"] = allocator
		filled, err := t.ask("fill", env, t.torch("fill"))
		if err == nil {
			t.size(allocator, filled.Bytes)
			if filled.Bytes > limit || filled.Bytes < limit*7/8 {
				err = fmt.Errorf("it got %d MiB under a cap of %d", filled.Bytes/share.MiB, limit/share.MiB)
			}
		}
		if err != nil {
			problems = append(problems, fmt.Errorf("with %s: %w", allocator, err))
		}
	}
	return errors.Join(problems...)
}

func checkTorchGraphs(t *trial) error {
	page, env, err := t.scheduledJob(t.schedule(), 0.25, 0.5)
	if err != nil {
		return err
	}
	result, err := t.ask("graphs", env, t.torch("graphs"))
	switch {
	case err != nil:
		return err
	case !result.Computes && t.report.Driver.Figures != Emulated:
		return errors.New("adding 1 to 1 on the GPU does not give 2")
	case !result.Computes:
		t.observe("the graph ran, but an emulated GPU computes no result")
	}
	return attached(page)
}

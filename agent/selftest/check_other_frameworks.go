package selftest

import (
	"fmt"

	"cotenant/agent/meter"
	"cotenant/agent/share"
)

var otherFrameworkChecks = []check{
	{"jax.memory", jax, seesTheCap(jaxFramework),
		"Under the interposer JAX finds the GPU, and sizes what it takes at its start by the cap."},
	{"tensorflow.memory", tensorFlow, seesTheCap(tensorFlowFramework),
		"Under the interposer TensorFlow finds the GPU, and sizes what it takes at its start by the cap."},
}

func seesTheCap(f framework) func(*trial) error {
	const limit = 8 * share.GiB
	return func(t *trial) error {
		page, env, err := t.newJob(meter.Settings{MemoryLimit: limit})
		if err != nil {
			return err
		}
		result, err := t.ask("memory", env, t.python(f.script, "memory"))
		if err != nil {
			return err
		}
		t.size("taken of 8192 MiB", result.Bytes)
		if result.Bytes > limit || result.Bytes < limit/2 {
			return fmt.Errorf("%s plans for %d MiB under a cap of %d", f.name, result.Bytes/share.MiB, limit/share.MiB)
		}
		return attached(page)
	}
}

// Package migguide holds the profile tables of NVIDIA's MIG user guide, for simulations. The agent
// never uses them: it asks the driver.
package migguide

import "cotenant/agent/mig"

const mib = 1 << 20

// A100 is the A100 80GB. The H100, H200 and B200 are cut the same way.
func A100() []mig.Profile {
	anySlice := []int{0, 1, 2, 3, 4, 5, 6}
	return []mig.Profile{
		{ID: 20, Name: "1g.10gb+me", Slices: 1, ComputeSlices: 1, SMs: 14, MemoryBytes: 9728 * mib, Starts: anySlice, Variant: true},
		{ID: 19, Name: "1g.10gb", Slices: 1, ComputeSlices: 1, SMs: 14, MemoryBytes: 9728 * mib, Starts: anySlice},
		{ID: 15, Name: "1g.20gb", Slices: 2, ComputeSlices: 1, SMs: 14, MemoryBytes: 19968 * mib, Starts: []int{0, 2, 4, 6}},
		{ID: 14, Name: "2g.20gb", Slices: 2, ComputeSlices: 2, SMs: 28, MemoryBytes: 19968 * mib, Starts: []int{0, 2, 4}},
		{ID: 9, Name: "3g.40gb", Slices: 4, ComputeSlices: 3, SMs: 42, MemoryBytes: 40192 * mib, Starts: []int{0, 4}},
		{ID: 5, Name: "4g.40gb", Slices: 4, ComputeSlices: 4, SMs: 56, MemoryBytes: 40192 * mib, Starts: []int{0}},
		{ID: 0, Name: "7g.80gb", Slices: 8, ComputeSlices: 7, SMs: 98, MemoryBytes: 80640 * mib, Starts: []int{0}},
	}
}

// A30 has four slices.
func A30() []mig.Profile {
	return []mig.Profile{
		{ID: 14, Name: "1g.6gb", Slices: 1, ComputeSlices: 1, SMs: 14, MemoryBytes: 5952 * mib, Starts: []int{0, 1, 2, 3}},
		{ID: 5, Name: "2g.12gb", Slices: 2, ComputeSlices: 2, SMs: 28, MemoryBytes: 11968 * mib, Starts: []int{0, 2}},
		{ID: 0, Name: "4g.24gb", Slices: 4, ComputeSlices: 4, SMs: 56, MemoryBytes: 24000 * mib, Starts: []int{0}},
	}
}

// Package migtest holds profile tables and workloads for tests and benchmarks.
package migtest

import (
	"cotenant/agent/internal/migguide"
	"cotenant/agent/mig"
)

// A100 is the A100 80GB. The H100, H200 and B200 are cut the same way.
func A100() []mig.Profile { return migguide.A100() }

// A30 has four slices.
func A30() []mig.Profile { return migguide.A30() }

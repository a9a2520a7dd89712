package main

import (
	"fmt"
	"os"
	"testing"

	"cotenant/cmd/fleet/fleettest"
)

// BenchmarkSummary reads a dump, which costs what sacct's output does. BenchmarkHistory in db reads from an agent.
func BenchmarkSummary(b *testing.B) {
	for _, jobs := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint(jobs), func(b *testing.B) {
			dump, err := os.CreateTemp(b.TempDir(), "dump")
			if err != nil {
				b.Fatal(err)
			}
			defer dump.Close()
			if err := fleettest.WriteDump(dump, jobs); err != nil {
				b.Fatal(err)
			}
			fleettest.Time(b, "../../bin/cotenant", fmt.Sprintf(`"jobs": %d,`, jobs), "summary", "--from", dump.Name(), "--json")
		})
	}
}

package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"cotenant/cmd/fleet/fleettest"
)

// BenchmarkManyJobs reads a dump, which costs what sacct's output does. BenchmarkHistory in db reads from an agent.
func BenchmarkManyJobs(b *testing.B) {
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
			for _, test := range [][2]string{
				{"summary --json", `"jobs": %d,`}, {"jobs", "\n%d "}, {"jobs -o all", "\n%d "},
				{"jobs -P", "\n%d|"}, {"jobs --csv -o all", "\n%d,"}, {"jobs --json", `"job_id":%d,`},
			} {
				b.Run(test[0], func(b *testing.B) {
					fleettest.Time(b, "../../bin/cotenant", fmt.Sprintf(test[1], jobs), append(strings.Fields(test[0]), "--from", dump.Name())...)
				})
			}
		})
	}
}

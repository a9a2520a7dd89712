// Command bench prints each of the packing targets beside the figure reached, from a folder of
// published data. With -fit it prints the speed model's values instead.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"cotenant/agent/pack/measured"
)

type report struct {
	targets, missed int
	forScripts      any // printed last, as one line of JSON, unless it is nil
}

func (r *report) heading(text string) { fmt.Printf("\n%s\n", text) }

func (r *report) note(format string, args ...any) { fmt.Printf("  "+format+"\n", args...) }

func (r *report) atMost(what string, figure, limit float64) {
	r.target(what, figure, "<=", limit, figure <= limit)
}

func (r *report) atLeast(what string, figure, limit float64) {
	r.target(what, figure, ">=", limit, figure >= limit)
}

func (r *report) target(what string, figure float64, relation string, limit float64, met bool) {
	verdict := "met"
	r.targets++
	if !met {
		verdict = "MISSED"
		r.missed++
	}
	fmt.Printf("  %-72s %8.3f %s %-7.3f %s\n", what, figure, relation, limit, verdict)
}

var parts = []struct {
	name string
	run  func(dir string, r *report) error
}{
	{"speed", benchSpeed}, {"forecast", benchForecast}, {"growth", benchGrowth}, {"fill", benchFill}, {"replay", benchReplay}, {"time", benchTime},
	{"turns", benchTurns}, {"site", benchSite}, {"clusters", benchClusters}, {"siteguests", benchBacklog},
}

var (
	fillSeeds = flag.Uint64("fill-seeds", 5, "seeds for each pod list and policy")
	siteSeeds = flag.Int("site-seeds", 5, "seeds for each site workload")
	firstSeed = flag.Uint64("seed", 101, "the first seed of the replays; the policies were tried out on those below 100")
	siteJobs  = flag.String("site-jobs", "", "the site workload's arrivals, if not those of itp-jobs/cluster09.csv")
)

func main() {
	dir := flag.String("data", "", "the folder of published data")
	only := flag.String("only", "speed,forecast,growth,fill,turns,replay,time", "parts to run; the others are site, clusters and siteguests")
	printFit := flag.Bool("fit", false, "print the speed model fitted to all of MISO's measurements")
	flag.Parse()
	if err := run(*dir, *only, *printFit); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(dir, only string, printFit bool) error {
	if printFit {
		data, err := measured.ReadMISO(filepath.Join(dir, "miso-a100"))
		if err != nil {
			return err
		}
		encoder := json.NewEncoder(os.Stdout)
		encoder.SetIndent("", "  ")
		return encoder.Encode(fit(data, "", everyMix))
	}
	var r report
	for _, part := range parts {
		if slices.Contains(strings.Split(only, ","), part.name) {
			if err := part.run(dir, &r); err != nil {
				return err
			}
		}
	}
	fmt.Printf("\n%d of %d targets met\n", r.targets-r.missed, r.targets)
	if r.forScripts == nil {
		return nil
	}
	return json.NewEncoder(os.Stdout).Encode(r.forScripts)
}

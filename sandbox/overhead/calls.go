package main

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"

	"cotenant/sandbox/cluster"
)

// calls asks the daemons themselves what they were asked, for the same jobs of two steps each.
func (b bench) calls() error {
	jobs := max(b.jobs/10, 1)
	return b.onPair(func(o *cluster.Options) { o.Accounting, o.NoCoscheduler = true, true }, func(p pair) {
		counts := map[*sandbox]map[string]int{}
		for _, s := range []*sandbox{p.stock, p.ours} {
			s.runAll(1, "true") // the first job fetches what the agent then keeps
			s.awaitEmptyOutbox()
			before := s.callCounts()
			s.runAll(jobs, "srun true && srun sleep 2")
			s.awaitEmptyOutbox()
			counts[s] = s.callCounts()
			for kind, count := range before {
				counts[s][kind] -= count
			}
		}
		fmt.Printf("Calls for each of %d share jobs of two steps, where the sides differ:\n", jobs)
		for _, kind := range slices.Sorted(maps.Keys(counts[p.ours])) {
			if stock, ours := counts[p.stock][kind], counts[p.ours][kind]; stock != ours {
				fmt.Printf("  %-36s stock %5.2f  cotenant %5.2f\n", kind, float64(stock)/float64(jobs), float64(ours)/float64(jobs))
			}
		}
	})
}

func (s *sandbox) awaitEmptyOutbox() {
	if !s.Stock {
		s.await("an empty outbox", func() bool { return s.sh("cotenantd outbox export --node=%s", s.NodeNames[0]) == "" })
	}
}

var callLine = regexp.MustCompile(`(?m)^\s+([A-Z][A-Z_]+)\s*\(\s*\d+\) count:(\d+)`)

// callCounts has slurmctld's calls by kind, and slurmdbd's, whose names begin with DBD.
func (s *sandbox) callCounts() map[string]int {
	counts := map[string]int{}
	for _, match := range callLine.FindAllStringSubmatch(s.sh("sdiag && sacctmgr show stats"), -1) {
		count, _ := strconv.Atoi(match[2])
		counts[match[1]] += count
	}
	return counts
}

package overview

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// leastHostMiB is the least host memory with which it is worth suggesting a job.
const leastHostMiB = 256

// Choice is a request that would start now.
type Choice struct {
	Share      float64    `json:"share"`
	Option     fleet.Text `json:"option"`
	GPUMemory  *uint64    `json:"gpu_memory_bytes"`
	CPUs       *int       `json:"cpus"`
	HostMemory *uint64    `json:"host_memory_bytes"` // null where Slurm does not count it
}

// Describe is the choice in one line.
func (c Choice) Describe() string {
	parts := text.GPUs(c.Share)
	if c.GPUMemory != nil {
		parts += " with " + share.FormatSize(*c.GPUMemory)
	}
	return parts + ": " + string(c.Option)
}

// spot is a GPU on its node.
type spot struct {
	*node
	gpu *gpu
}

// group is the GPUs of one type in one partition, as one asker may use them.
type group struct {
	partition    slurm.Partition
	gpuType      string
	named        bool // The partition has other types, so a request must name this one.
	spots        []spot
	open         []spot // those on nodes that can be given the asker's jobs now
	closed       int    // how many are on nodes that are kept from the asker, and not just in use
	kinds        []shape
	host         host
	limits       quotas
	maxShare     func(perGPU int, memory share.Memory) int
	now          time.Time
	asker        Asker
	timeLimit    time.Duration // that the job would have; 0 for none
	mustNameTime bool          // It is shorter than the job has asked for.
	billsLargest bool

	takesGuests bool // by the site's policy for the asker
}

// groupsIn sorts a partition's GPUs by type. Only the nodes that allowed accepts are open.
func (o *Overview) groupsIn(p slurm.Partition, nodes []*node, asker Asker, allowed func(*node) bool) (groups []*group) {
	limits, terms := asker.quotasIn(p), o.Site.Policies.For(p.Name, asker.QOS, asker.Account)
	isShut := asker.whyShut(p) != ""
	for _, n := range nodes {
		if !slices.Contains(n.Partitions, p.Name) {
			continue
		}
		isClosed := isShut || n.closure(asker.User) != ""
		isOpen := !isClosed && allowed(n) && n.occupancy(p, asker.User) == ""
		for i := range n.gpus {
			s := spot{n, &n.gpus[i]}
			at := slices.IndexFunc(groups, func(g *group) bool { return g.gpuType == s.gpu.Type })
			if at < 0 {
				at, groups = len(groups), append(groups, &group{
					partition: p, gpuType: s.gpu.Type, host: o.hostRules(p, limits), limits: limits, now: o.Now,
					asker: asker, timeLimit: p.DefaultTime, billsLargest: o.setting("PriorityFlags", "max_tres"),
				})
			}
			if groups[at].add(s, isOpen); isClosed {
				groups[at].closed++
			}
		}
	}
	for _, g := range groups {
		g.named, g.takesGuests = len(groups) > 1 && g.gpuType != "", terms.HasGuests()
		if terms.MaxShare.IsShare() && g.host.filtered {
			g.maxShare = terms.MaxShare.Count
		}
	}
	return groups
}

func (g *group) add(s spot, isOpen bool) {
	if g.spots = append(g.spots, s); isOpen {
		g.open = append(g.open, s)
	}
	if kind := shapeOf(s.node, s.gpu); kind.perGPU > 0 && !g.partition.WholeNodes && !slices.Contains(g.kinds, kind) {
		g.kinds = append(g.kinds, kind)
	}
}

// freeGPUs counts those that a job could have whole now.
func (g *group) freeGPUs() (free int) {
	for _, s := range g.open {
		var need needs
		need.cpus, need.mib = g.host.forWholeGPU(shapeOf(s.node, s.gpu))
		if s.gpu.isFree() && s.hasCPUs(need) && s.hasMemory(need) && s.isFreeFor(g.timeLimit, g.now) {
			free++
		}
	}
	return free
}

// A concession is what a request gives up in order to start.
type concession int

const (
	asItComes   concession = iota // with the cores, host memory and time that a share gets unasked
	lessHost                      // with no more cores and host memory than are free
	shorterTime                   // and with a time limit that ends before others need the node
)

// largest finds the largest share of at most this part of a GPU that would start now. It also returns the
// limit, if any, that kept it from being larger.
func (g *group) largest(most float64, give concession) (best Choice, limit string) {
	top := 0
	for _, kind := range g.kinds {
		top = max(top, kind.perGPU)
	}
	var bestNeed needs
	var bestSpot spot
	for count := top; count > 0; count-- {
		usual := needs{gpuType: g.gpuType, count: count}
		usual.cpus, usual.mib = g.host.forShare(count, g.kinds)
		for _, s := range g.open {
			part := float64(count) / float64(max(s.gpu.shares(), 1))
			if part <= best.Share || part > most || !s.takesShares() || s.freeShares(s.gpu) < count || s.gpu.memoryFor(count) == 0 || !s.gpu.hasPlace(count) {
				continue
			}
			need, fits := g.fit(s, usual, give)
			if !fits {
				continue
			}
			if barred := g.barred(s, need); barred != "" {
				limit = barred
			} else {
				best.Share, bestNeed, bestSpot = part, need, s
			}
		}
	}
	if best.Share > 0 {
		best = g.choice(bestSpot, bestNeed, give)
	}
	return best, limit
}

// fit tells whether a node has the cores, host memory and time for a share, and returns its needs there.
func (g *group) fit(s spot, need needs, give concession) (needs, bool) {
	need.gres, need.perGPU = s.gpu.gres(), s.gpu.shares()
	freeCPUs := s.FreeCPUs - s.gpu.farCPUs
	if give >= lessHost {
		threads := max(s.Threads, 1)
		need.cpus = max(min(need.cpus, min(freeCPUs, g.limits.left("cpu"))/threads*threads), 1)
		need.mib = min(need.mib, max(min(s.FreeMemoryMiB, g.limits.left("mem")), leastHostMiB))
		if g.host.MostPerCPU > 0 { // or Slurm would add CPUs
			need.mib = min(need.mib, g.host.MostPerCPU*need.cpus)
		}
	}
	inTime := s.isFreeFor(g.timeLimit, g.now) || give == shorterTime && g.minutesOn(s) > 0
	return need, inTime && s.inWholeCores(need.cpus) <= freeCPUs && s.hasMemory(need)
}

// minutesOn is the longest time limit for a node that others will need. It leaves a margin for typing, and for backfill's rounding.
func (g *group) minutesOn(s spot) int {
	const margin = 3
	return int(s.keptFrom.Sub(g.now).Minutes()) - margin
}

// billed is the job with its cost in the partition.
func (g *group) billed(need needs) needs {
	need.bill = g.partition.Bill(need.total, g.billsLargest)
	return need
}

// exceeded returns the first of the asker's limits that a job would pass, or nil.
func (g *group) exceeded(need needs) *slurm.Quota {
	if len(g.limits) == 0 {
		return nil
	}
	return g.limits.exceeded(g.billed(need))
}

func (g *group) barred(s spot, need needs) string {
	if g.maxShare != nil && need.count > g.maxShare(need.perGPU, s.gpu.Memory) {
		return "the site's policy allows no larger share here"
	}
	if q := g.exceeded(need); q != nil {
		return describeQuota(*q)
	}
	return ""
}

func (g *group) choice(s spot, need needs, give concession) Choice {
	c := Choice{Share: float64(need.count) / float64(need.perGPU), GPUMemory: new(s.gpu.memoryFor(need.count)), CPUs: &need.cpus}
	options := []string{g.option(need.gres, need.count)}
	alike := !slices.ContainsFunc(g.kinds, func(kind shape) bool { return kind.perGPU != need.perGPU })
	if g.host.filtered && alike && !g.named && need.perGPU <= 1000 {
		// The filter rounds a percentage up to whole shares.
		options[0] = g.placed(fmt.Sprintf("--gpu-share=%g%%", math.Floor(1000*c.Share+1e-9)/10))
	}
	if need.mib > 0 {
		c.HostMemory = new(uint64(need.mib) * share.MiB)
	}
	if cpus, mib := g.host.forShare(need.count, g.kinds); give == lessHost || need.cpus != cpus || need.mib != mib {
		if options = append(options, fmt.Sprint("--cpus-per-task=", need.cpus)); need.mib > 0 {
			options = append(options, fmt.Sprintf("--mem=%dM", need.mib))
		}
	}
	if !s.isFreeFor(g.timeLimit, g.now) {
		options = append(options, fmt.Sprintf("--time=%s", text.Clock(float64(60*min(g.minutesOn(s), g.limits.most(slurm.Minutes))))))
	} else if g.mustNameTime {
		options = append(options, "--time="+text.Clock(g.timeLimit.Seconds()))
	}
	c.Option = fleet.Text(strings.Join(options, " "))
	return c
}

func (g *group) option(gres string, count int) string {
	if g.named {
		gres += ":" + g.gpuType
	}
	return g.placed(fmt.Sprintf("--gres=%s:%d", gres, count))
}

// placed puts the account, QOS and partition before an option, where they are not the default.
func (g *group) placed(option string) string {
	if g.partition.IsDefault {
		return g.asker.options + option
	}
	return g.asker.options + "--partition=" + g.partition.Name + " " + option
}

// largerThan lists the shares, each larger than the last, that would start by giving something up.
func (g *group) largerThan(least, most float64) []Choice {
	choices := []Choice{}
	for _, give := range []concession{lessHost, shorterTime} {
		if c, _ := g.largest(most, give); c.Share > least {
			choices, least = append(choices, c), c.Share
		}
	}
	return choices
}

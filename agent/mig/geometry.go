// Package mig places and keeps the MIG instances of one GPU. A shard is a memory slice. Instances
// never overlap, the intent is saved before the hardware changes, and an instance that somebody
// else made is never touched. The package does not call NVML, so that simulators can use it.
package mig

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"slices"
)

// MaxSlices is the most memory slices that a GPU may have. Placement visits every layout, and
// their number grows exponentially with it.
const MaxSlices = 8

// Profile is a kind of GPU instance, as the driver describes it.
type Profile struct {
	ID            int    // the driver's; one id means different sizes on different GPUs
	Name          string // such as 3g.40gb
	Slices        int    // of memory
	ComputeSlices int
	SMs           int
	MemoryBytes   uint64
	Starts        []int // memory slices at which it may begin
	Variant       bool  // with special media or graphics engines (+me, +gfx): never given to a job
}

// Placement is a profile at one of its starts.
type Placement struct {
	Profile Profile
	Start   int
	// LastResort marks a placement with no more compute than a smaller request gets.
	LastResort bool
}

// Size is what a request for some number of slices is sure to get, last resorts aside.
type Size struct {
	Slices      int    `json:"slices"`
	Profile     string `json:"profile"` // some starts have a profile with more compute
	MemoryBytes uint64 `json:"memory_bytes"`
}

// Layout is the set of instances on a GPU. The zero value is an empty GPU.
type Layout struct {
	used, starts uint8 // a bit per memory slice
}

type span struct{ start, slices int }

func (s span) mask() uint8 { return uint8((1<<s.slices - 1) << s.start) }

func (s span) overlaps(other span) bool { return s.mask()&other.mask() != 0 }

func (p Placement) span() span { return span{p.Start, p.Profile.Slices} }

// With adds an instance.
func (l Layout) With(p Placement) Layout { return l.with(p.span()) }

// UsedSlices counts the memory slices taken.
func (l Layout) UsedSlices() int { return bits.OnesCount8(l.used) }

func (l Layout) with(s span) Layout    { return Layout{l.used | s.mask(), l.starts | 1<<s.start} }
func (l Layout) without(s span) Layout { return Layout{l.used &^ s.mask(), l.starts &^ (1 << s.start)} }
func (l Layout) free(s span) bool      { return l.used&s.mask() == 0 }

func (l Layout) spans() []span {
	var spans []span
	for slice := range MaxSlices {
		switch bit := uint8(1) << slice; {
		case l.starts&bit != 0:
			spans = append(spans, span{slice, 1})
		case l.used&bit != 0:
			spans[len(spans)-1].slices++
		}
	}
	return spans
}

// Geometry is what can be placed where on one model of GPU.
type Geometry struct {
	slices   int
	profiles []Profile
	spans    []span      // of every profile, since others may create any of them
	offered  []Placement // by size, then start: the most compute that each span allows
	sizes    []Size
}

// NewGeometry works out the placements to offer. Last resorts are left out unless asked for.
func NewGeometry(profiles []Profile, lastResort bool) (*Geometry, error) {
	g := &Geometry{profiles: profiles}
	best := map[span]Profile{}
	for _, profile := range profiles {
		for _, start := range profile.Starts {
			s := span{start, profile.Slices}
			if start < 0 || s.slices < 1 || start+s.slices > MaxSlices {
				return nil, fmt.Errorf("MIG profile %s takes %d memory slices from slice %d, and only GPUs of up to %d slices are supported",
					profile.Name, s.slices, start, MaxSlices)
			}
			g.slices = max(g.slices, start+s.slices)
			if !slices.Contains(g.spans, s) {
				g.spans = append(g.spans, s)
			}
			if !profile.Variant && profile.ComputeSlices > best[s].ComputeSlices {
				best[s] = profile
			}
		}
	}
	if len(best) == 0 {
		return nil, errors.New("the GPU offers no MIG profile: check with nvidia-smi that MIG mode is on and not pending")
	}
	slices.SortFunc(g.spans, func(a, b span) int { return cmp.Or(a.slices-b.slices, a.start-b.start) })
	for _, s := range g.spans {
		if profile, ok := best[s]; ok {
			g.offer(Placement{Profile: profile, Start: s.start}, lastResort)
		}
	}
	g.sizes = sizesOf(g.offered)
	return g, nil
}

func (g *Geometry) offer(p Placement, lastResort bool) {
	p.LastResort = slices.ContainsFunc(g.offered, func(smaller Placement) bool {
		return smaller.Profile.Slices < p.Profile.Slices && smaller.Profile.ComputeSlices >= p.Profile.ComputeSlices
	})
	if lastResort || !p.LastResort {
		g.offered = append(g.offered, p)
	}
}

func sizesOf(offered []Placement) []Size {
	weakestFirst := slices.DeleteFunc(slices.Clone(offered), func(p Placement) bool { return p.LastResort })
	slices.SortStableFunc(weakestFirst, func(a, b Placement) int {
		return cmp.Or(a.Profile.Slices-b.Profile.Slices, a.Profile.ComputeSlices-b.Profile.ComputeSlices)
	})
	var sizes []Size
	for _, p := range weakestFirst {
		sizes = append(sizes, Size{p.Profile.Slices, p.Profile.Name, p.Profile.MemoryBytes})
	}
	return slices.CompactFunc(sizes, func(a, b Size) bool { return a.Slices == b.Slices })
}

// Slices counts the GPU's memory slices.
func (g *Geometry) Slices() int { return g.slices }

// Sizes lists the sizes on offer, smallest first.
func (g *Geometry) Sizes() []Size { return slices.Clone(g.sizes) }

// RoundUp gives the smallest size that holds a request.
func (g *Geometry) RoundUp(request int) (Size, error) {
	for _, size := range g.sizes {
		if request >= 1 && size.Slices >= request {
			return size, nil
		}
	}
	return Size{}, fmt.Errorf("no MIG instance has %d memory slices: ask for 1 to %d", request, g.sizes[len(g.sizes)-1].Slices)
}

// Candidates lists the free placements of exactly this size, lowest start first. It gives last
// resorts only when there is nothing else.
func (g *Geometry) Candidates(layout Layout, size int) []Placement {
	var regular, lastResorts []Placement
	for _, p := range g.offered {
		switch {
		case p.Profile.Slices != size || !layout.free(p.span()):
		case p.LastResort:
			lastResorts = append(lastResorts, p)
		default:
			regular = append(regular, p)
		}
	}
	if len(regular) == 0 {
		return lastResorts
	}
	return regular
}

// Fits lists the sizes that have a free placement, smallest first.
func (g *Geometry) Fits(layout Layout) []Size {
	return slices.DeleteFunc(g.Sizes(), func(size Size) bool { return len(g.Candidates(layout, size.Slices)) == 0 })
}

// layouts lists every legal layout, the empty one first.
func (g *Geometry) layouts() []Layout {
	all := []Layout{{}}
	for _, s := range g.spans {
		for _, layout := range all {
			if layout.free(s) {
				all = append(all, layout.with(s))
			}
		}
	}
	return all
}

func (g *Geometry) profile(id int) Profile {
	for _, profile := range g.profiles {
		if profile.ID == id {
			return profile
		}
	}
	return Profile{ID: id, Name: fmt.Sprintf("profile %d", id)}
}

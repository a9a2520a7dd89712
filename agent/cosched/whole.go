package cosched

import (
	"maps"
	"sync"
	"time"

	"cotenant/agent/pack/place"
	"cotenant/agent/share"
)

// usualFor is how long a size of whole-GPU job counts as usual after one was seen.
const usualFor = 7 * 24 * time.Hour

// wholeSize is so many whole GPUs on one node, of one type or any.
type wholeSize struct {
	gpus    int
	gpuType string
}

// wholeJobs remembers when each size of whole-GPU job was last seen. The zero value is ready.
type wholeJobs struct {
	mu   sync.Mutex
	seen map[wholeSize]time.Time
}

func (w *wholeJobs) add(size wholeSize, at time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.seen == nil {
		w.seen = map[wholeSize]time.Time{}
	}
	if at.After(w.seen[size]) {
		w.seen[size] = at
	}
}

func (w *wholeJobs) addRun(run share.Run) {
	if held := run.Allocations; len(held) > 0 && held[0].GRES == "gpu" {
		w.add(wholeSize{len(held), held[0].GPUType}, run.Start)
	}
}

func (w *wholeJobs) usual(now time.Time) (sizes []wholeSize) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.seen, func(_ wholeSize, at time.Time) bool { return now.Sub(at) > usualFor })
	for size := range w.seen {
		sizes = append(sizes, size)
	}
	return sizes
}

// reserve is the room that steering leaves to one size of whole-GPU job.
type reserve struct {
	wholeSize
	wanted, places int // how many such jobs should be able to start, and can
}

func (r *reserve) idleOn(node *place.Node) (idle int) {
	for i := range node.GPUs {
		if g := &node.GPUs[i]; g.Free == g.Shards && (r.gpuType == "" || r.gpuType == g.Type) {
			idle++
		}
	}
	return idle
}

// reserves wants a place for each whole-GPU job that is pending, and one for each usual size.
func (b *board) reserves() []reserve {
	wanted := map[wholeSize]int{}
	for _, job := range b.jobs {
		if job.GPUs > 0 && job.WaitsForRoom() {
			wanted[wholeSize{job.GPUs, job.GPUType}] += job.NodeCount
		}
	}
	for _, size := range b.usualSizes {
		wanted[size] = max(wanted[size], 1)
	}
	var reserves []reserve
	for size, count := range wanted {
		reserves = append(reserves, reserve{wholeSize: size, wanted: count})
	}
	return reserves
}

// count adds a node's room for whole-GPU jobs to the board's, or with a sign of -1 takes it out.
func (b *board) count(node *place.Node, sign int) {
	for i := range b.kept {
		r := &b.kept[i]
		r.places += sign * (r.idleOn(node) / r.gpus)
	}
	if isIdle(node) {
		b.idleNodes += sign
	}
}

func isIdle(node *place.Node) bool { return (&reserve{}).idleOn(node) == len(node.GPUs) }

// spares tells whether a job on this node would leave whole-GPU jobs the room that they need. A job
// of unknown use has no known gain to set against them, so it also leaves the last idle node alone.
func (b *board) spares(job place.Job, index int) bool {
	node := &b.free[index]
	if !job.Measured && b.idleNodes == 1 && isIdle(node) {
		return false
	}
	for i := range b.kept {
		r := &b.kept[i]
		if r.places > r.wanted {
			continue
		}
		gpu, fits := b.rule.Pick(node, job.Shape)
		if !fits || gpu == place.NoGPU {
			return true
		}
		g := &node.GPUs[gpu]
		opens := g.Free == g.Shards && (r.gpuType == "" || r.gpuType == g.Type)
		// While there are too few places, any idle GPU may be part of the next.
		if opens && (r.places < r.wanted || r.idleOn(node)%r.gpus == 0) {
			return false
		}
	}
	return true
}

package cosched

import (
	"slices"
	"time"

	"cotenant/agent/pack/outlook"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// conditions is what the filter's files depend on besides jobs' own history.
type conditions struct {
	outlook.Outlook
	migRoom []part // the sizes for which some GPU in MIG mode has room
}

// part is so many of a GPU's shards.
type part struct{ shards, of int }

func (o conditions) equal(other conditions) bool {
	return o.Outlook == other.Outlook && slices.Equal(o.migRoom, other.migRoom)
}

// demand forecasts from samples of the queue at even intervals.
type demand struct {
	forecast outlook.Forecast
	sampled  time.Time
}

// sample takes in the jobs that run or could run.
func (d *demand) sample(nodes []slurm.Node, jobs []slurm.Queued, catalog *Catalog, model speed.Model) (o conditions) {
	awaited := map[string]bool{} // room on these types of GPU is spoken for
	for _, job := range jobs {
		awaited[job.GPUType] = awaited[job.GPUType] || job.WaitsForRoom()
	}
	var census outlook.Census
	var shards float64
	for _, node := range nodes {
		for _, gpu := range usableGPUs(node) {
			census.GPUs, shards = census.GPUs+1, shards+float64(gpu.Shards)
			if len(gpu.MIGSizes) == 0 {
				census.PlainGPUs++
			}
			for _, count := range gpu.MIGFits {
				if room := (part{count, gpu.Shards}); !awaited[gpu.Type] && !slices.Contains(o.migRoom, room) {
					o.migRoom = append(o.migRoom, room)
				}
			}
		}
	}
	if shards == 0 {
		return o
	}
	for _, job := range jobs {
		if job.Pending() && !job.WaitsForRoom() && !heldForSteering(job, time.Now()) {
			continue
		}
		size := float64(job.GPUs) + float64(job.Shards)*census.GPUs/shards
		if job.Shards > 0 {
			known := catalog.Lookup(identity(job))
			census.Sharing, census.Busy = census.Sharing+1, census.Busy+known.Load(model).Busy
			if job.Marks.Size != "" && known.Level.IsSameJob() { // its share may have been cut already
				size = known.Size(model, 0).Share
			}
		}
		census.Wanted += size * float64(job.NodeCount)
	}
	o.Outlook = d.forecast.Add(census)
	return o
}

// powerLimits gives watts by type of GPU. Where GPUs of one type differ, it is 0, which is unknown.
func powerLimits(nodes []slurm.Node) map[string]float64 {
	limits := map[string]float64{}
	for _, node := range nodes {
		for _, gpu := range usableGPUs(node) {
			watts := float64(gpu.Watts)
			if other, seen := limits[gpu.Type]; seen && other != watts {
				watts = 0
			}
			limits[gpu.Type] = watts
		}
	}
	return limits
}

// usableGPUs is the GPUs of a node that can take share jobs now.
func usableGPUs(node slurm.Node) []share.GPUOffer {
	if !node.Usable || node.Offer == nil {
		return nil
	}
	return node.Offer.GPUs
}

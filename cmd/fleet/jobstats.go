package fleet

import (
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strings"

	"cotenant/agent/slurm"
)

// maxJobstats is far above a record of a thousand nodes, and stops a comment that unpacks without end.
const maxJobstats = 4 << 20

// Princeton's jobstats writes JS1: and the base64 of gzipped JSON, or a short word if it has no figures.
var jobstatsForm = regexp.MustCompile(`JS1:(H4sI[A-Za-z0-9+/]*={0,2})`)

// jobstats has figures by node and then by GPU.
type jobstats struct {
	Nodes map[string]struct {
		BusyPercent map[string]*float64 `json:"gpu_utilization"`
		PeakBytes   map[string]*float64 `json:"gpu_used_memory"`
		TotalBytes  map[string]*float64 `json:"gpu_total_memory"`
	}
}

// addJobstats prefers jobstats' figures to Slurm's own, which are peaks of steps. They are those of the
// whole card, so they say nothing of a share.
func addJobstats(record *slurm.Record) error {
	if record.Alloc.GPUs == 0 || !strings.Contains(record.AdminComment, "JS1:") {
		return nil
	}
	found := jobstatsForm.FindStringSubmatch(record.AdminComment)
	if found == nil {
		return nil
	}
	var stats jobstats
	text, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, strings.NewReader(found[1])))
	if err == nil {
		err = json.NewDecoder(io.LimitReader(text, maxJobstats)).Decode(&stats)
	}
	if err != nil {
		return fmt.Errorf("its record from jobstats is cut short, damaged or over 4 MiB: %w", err)
	}
	var busy, peak, total overGPUs
	for _, node := range stats.Nodes {
		busy.add(node.BusyPercent, 100)
		peak.add(node.PeakBytes, 1<<50)
		total.add(node.TotalBytes, 1<<50)
	}
	// A figure that some GPUs lack, as MIG instances do, would understate the job's use.
	gpus := record.Alloc.GPUs
	if busy.count == gpus {
		record.GPUBusy, record.UseSource = new(busy.sum/100/float64(gpus)), "jobstats"
	}
	if peak.count == gpus {
		record.GPUMemoryPeak = &peak.sum
	}
	if total.count == gpus && total.sum > 0 {
		record.GPUMemoryHeld = &total.sum
	}
	return nil
}

type overGPUs struct {
	sum   float64
	count int
}

func (o *overGPUs) add(figures map[string]*float64, most float64) {
	for _, figure := range figures {
		if figure != nil && *figure >= 0 && *figure <= most {
			o.sum, o.count = o.sum+*figure, o.count+1
		}
	}
}

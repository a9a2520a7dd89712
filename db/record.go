package db

import (
	"errors"
	"fmt"
	"math"

	"github.com/klauspost/compress/zstd"

	"cotenant/agent/share"
	"cotenant/db/packed"
)

// detail is what Query.Brief leaves out of a run. Any other field, a new one too, is in the brief.
type detail struct {
	Command  string          `json:"command"`
	Reasons  []string        `json:"reasons"`
	Notes    []share.Note    `json:"notes"`
	Bursts   share.Histogram `json:"bursts"`
	Gaps     share.Histogram `json:"gaps"`
	Timeline share.Timeline  `json:"timeline"`
}

func split(whole *share.Run) (share.Run, detail) {
	run := whole.Clone()
	rest := detail{Command: run.Command, Notes: run.Notes, Timeline: run.Usage.Timeline}
	run.Command, run.Notes, run.Usage.Timeline = "", nil, share.Timeline{}
	for _, note := range rest.Notes {
		run.AddNote(note.Kind, "") // Totals count runs by these.
	}
	for i := range run.Allocations {
		rest.Reasons = append(rest.Reasons, run.Allocations[i].Reason)
		run.Allocations[i].Reason = ""
	}
	if run.Usage.Kernels != nil {
		kernels := *run.Usage.Kernels
		rest.Bursts, rest.Gaps = kernels.Bursts, kernels.Gaps
		kernels.Bursts, kernels.Gaps = share.Histogram{}, share.Histogram{}
		run.Usage.Kernels = &kernels
	}
	for i := range rest.Timeline.Points {
		point := &rest.Timeline.Points[i]
		point.GPUBusy = rounded(point.GPUBusy, 1024)
		point.GPUMemory = rounded(point.GPUMemory, 1/float64(share.MiB))
	}
	return run, rest
}

// rounded drops the bits that no sketch shows. They would be half of the database.
func rounded(stat *share.Stat, stepsPerUnit float64) *share.Stat {
	if stat == nil {
		return nil
	}
	round := func(value, steps float64) float64 { return math.Round(value*steps) / steps }
	return &share.Stat{Mean: round(stat.Mean, stepsPerUnit), Peak: round(stat.Peak, stepsPerUnit), Seconds: round(stat.Seconds, 16)}
}

func (rest *detail) joinTo(run *share.Run) {
	run.Command, run.Notes, run.Usage.Timeline = rest.Command, rest.Notes, rest.Timeline
	for i := range min(len(run.Allocations), len(rest.Reasons)) {
		run.Allocations[i].Reason = rest.Reasons[i]
	}
	if kernels := run.Usage.Kernels; kernels != nil {
		kernels.Bursts, kernels.Gaps = rest.Bursts, rest.Gaps
	}
}

// maxDetailBytes is far above any run's details. Damaged ones can claim any size.
const maxDetailBytes = 64 << 20

var (
	briefCodec  = packed.For[share.Run]()
	detailCodec = packed.For[detail]()

	// Only details are compressed: a query over many runs does not read them. Fixed options cannot fail.
	compressor, _   = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(64<<10))
	decompressor, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(maxReaders), zstd.WithDecoderMaxMemory(maxDetailBytes))
)

func encode(run *share.Run) (brief, rest []byte, err error) {
	briefRun, details := split(run)
	brief, briefErr := briefCodec.Marshal(&briefRun)
	rest, restErr := encodeDetail(&details)
	return brief, rest, errors.Join(briefErr, restErr)
}

func encodeDetail(details *detail) ([]byte, error) {
	rest, err := detailCodec.Marshal(details)
	return compressor.EncodeAll(rest, nil), err
}

// decode reads the run of a row with this job id, or with no rest its brief.
func decode(brief, rest []byte, jobID int64, run *share.Run) error {
	if err := decodeBrief(brief, jobID, run); err != nil || rest == nil {
		return err
	}
	return decodeDetail(rest, run)
}

// decodeBrief checks the job id, since a brief has no checksum and other bytes may parse as one.
func decodeBrief(brief []byte, jobID int64, run *share.Run) error {
	err := briefCodec.Unmarshal(brief, run)
	if err == nil && int64(run.JobID) != jobID {
		return fmt.Errorf("the record of job %d names job %d", jobID, run.JobID)
	}
	return err
}

func decodeDetail(rest []byte, run *share.Run) error {
	rest, err := decompressor.DecodeAll(rest, nil)
	if err != nil {
		return err
	}
	var details detail
	if err := detailCodec.Unmarshal(rest, &details); err != nil {
		return err
	}
	details.joinTo(run)
	return nil
}

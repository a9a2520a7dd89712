// Package fleet gathers what the agents, sacct and saved dumps know about jobs. Each run of a job
// comes out once, and is either complete or names the nodes of which nothing is known.
package fleet

import (
	"cmp"
	"encoding/json"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// Text is a string that is null in JSON when it is unknown.
type Text string

// MarshalJSON implements json.Marshaler.
func (t Text) MarshalJSON() ([]byte, error) {
	if t == "" {
		return []byte("null"), nil
	}
	return json.Marshal(string(t))
}

// The states of a job that only an agent knows.
const (
	Running Text = "RUNNING"
	Ended   Text = "ENDED"
)

// Job is one run of a job, on all its nodes.
type Job struct {
	JobID     *uint32 `json:"job_id"`
	DisplayID string  `json:"display_id"`
	Cluster   Text    `json:"cluster"`
	Name      Text    `json:"name"`
	User      Text    `json:"user"`
	Account   Text    `json:"account"`
	Partition Text    `json:"partition"`
	QOS       Text    `json:"qos"`
	State     Text    `json:"state"`

	Submit  *time.Time `json:"submit"`
	Start   *time.Time `json:"start"`
	End     *time.Time `json:"end"`
	Elapsed *float64   `json:"elapsed_seconds"`

	GRES    string   `json:"gres"` // "gpu", "shard", "mps" or "guest"
	GPUs    *float64 `json:"gpus"` // over all nodes; a fraction for a share, and nil if its size is unknown
	Shards  *int     `json:"shards"`
	GPUType Text     `json:"gpu_type"`
	CPUs    *int     `json:"cpus"`

	NodeList     Text     `json:"node_list"`
	MissingNodes []string `json:"missing_nodes"`

	// Runs has one item for each node of which there is a record.
	Runs []share.Run `json:"-"`
	// SacctBusy is Slurm's or jobstats' figure for whole GPUs, and is set only if there are no Runs.
	SacctBusy *float64 `json:"-"`
	// The rest of what those two measured.
	otherPeak, otherHeld *float64
	otherSource          string
	// typedGPUs is Slurm's count of each type, if there are several.
	typedGPUs map[string]int
	// NodeCount is 0 if unknown.
	NodeCount int `json:"-"`
}

// Identity is the same for the runs of a requeued job, and differs when Slurm's ids wrap around.
func (j Job) Identity() [4]string {
	return [4]string{string(j.Cluster), j.DisplayID, string(j.User), string(j.Name)}
}

// Complete tells whether every node's record is there.
func (j Job) Complete() bool { return len(j.Runs) > 0 && len(j.MissingNodes) == 0 }

// Waited is the time in the queue, in seconds.
func (j Job) Waited() *float64 {
	if j.Submit == nil || j.Start == nil || j.Start.Before(*j.Submit) {
		return nil
	}
	return new(j.Start.Sub(*j.Submit).Seconds())
}

// Mode names the modes of the job's GPUs.
func (j Job) Mode() Text {
	var modes string
	for i := range j.Runs {
		for _, allocation := range j.Runs[i].Allocations {
			if mode := string(allocation.Mode); modes == "" {
				modes = mode
			} else if !strings.Contains(modes, mode) {
				modes += "+" + mode
			}
		}
	}
	return Text(modes)
}

// Allocations are those of all nodes.
func (j Job) Allocations() []share.Allocation {
	all := []share.Allocation{}
	for _, run := range j.Runs {
		all = append(all, run.Allocations...)
	}
	return all
}

// Compare orders jobs as sacct does, and the runs of a job by time.
func Compare(a, b Job) int {
	first, _ := slurm.ParseJobRef(a.DisplayID)
	second, _ := slurm.ParseJobRef(b.DisplayID)
	return cmp.Or(cmp.Compare(first.Number, second.Number), cmp.Compare(len(a.DisplayID), len(b.DisplayID)),
		cmp.Compare(a.DisplayID, b.DisplayID), orZero(a.Start).Compare(orZero(b.Start)))
}

func orZero[T any](pointer *T) (value T) {
	if pointer != nil {
		value = *pointer
	}
	return value
}

func nonZero[T comparable](value *T) *T {
	var zero T
	if *value == zero {
		return nil
	}
	return value
}

// Package share holds the types that every other package speaks: requests, grants, runs and samples.
// It does no I/O and imports nothing else of ours. An unknown value is nil, never 0.
package share

import (
	"fmt"
	"strings"
)

// Mode is the way in which a job's share is enforced.
type Mode string

// The modes that can be asked for, then those that only describe a run.
const (
	Auto      Mode = "auto"
	MPS       Mode = "mps"
	MIG       Mode = "mig"
	Timeslice Mode = "timeslice"

	Whole      Mode = "whole"      // the job holds whole GPUs
	Guest      Mode = "guest"      // it uses the time and memory that a GPU's owners leave idle
	Observed   Mode = "observed"   // observe_only: recorded, not limited
	Unenforced Mode = "unenforced" // started while the agent was down
)

// ParseMode reads a mode that can be asked for.
func ParseMode(text string) (Mode, error) {
	switch mode := Mode(strings.ToLower(strings.TrimSpace(text))); mode {
	case Auto, MPS, MIG, Timeslice:
		return mode, nil
	default:
		return "", fmt.Errorf("%.40q is not a mode: use auto, mps, mig or timeslice", text)
	}
}

// Options are a job's --gpu-* options as typed. They come from the user's client, so they are
// requests: none of them can raise a share. Each field is a string or a bool, and its JSON name is
// the option's key in spank/options.c.
type Options struct {
	Share      string `json:"share,omitempty"` // only steps give it: the job's own has become its allocation
	Mode       string `json:"mode,omitempty"`
	Limit      string `json:"limit,omitempty"`
	Grow       bool   `json:"grow,omitempty"`
	Interposer string `json:"interposer,omitempty"`
	Guest      string `json:"guest,omitempty"`
	Alone      bool   `json:"alone,omitempty"`
}

// Request is Options, parsed.
type Request struct {
	Mode         Mode    `json:"mode"`
	Limit        float64 `json:"limit,omitempty"` // ceiling on compute, 0 to 1; 0 if none was given
	Grow         bool    `json:"grow,omitempty"`
	NoInterposer bool    `json:"no_interposer,omitempty"`
	Guest        uint64  `json:"guest_bytes,omitempty"` // the memory that a guest asked for
	Alone        bool    `json:"alone,omitempty"`       // It wants no guest on its GPUs.
}

// Parse checks the options and names the one at fault.
func (o Options) Parse() (Request, error) {
	request := Request{Mode: Auto, Grow: o.Grow, Alone: o.Alone}
	var err error
	if o.Mode != "" {
		if request.Mode, err = ParseMode(o.Mode); err != nil {
			return Request{}, fmt.Errorf("--gpu-mode: %w", err)
		}
	}
	if o.Limit != "" {
		if request.Limit, err = ParsePercent(o.Limit); err != nil {
			return Request{}, fmt.Errorf("--gpu-limit: %w", err)
		}
	}
	if o.Guest != "" {
		if request.Guest, err = ParseSize(o.Guest); err != nil {
			return Request{}, fmt.Errorf("--gpu-guest: %w", err)
		}
	}
	if o.Interposer != "" {
		on, err := ParseSwitch(o.Interposer)
		if err != nil {
			return Request{}, fmt.Errorf("--gpu-interposer: %w", err)
		}
		request.NoInterposer = !on
	}
	return request, nil
}

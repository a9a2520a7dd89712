package moderule

import (
	"strings"
	"testing"

	"cotenant/agent/share"
)

const auto, mps, mig, slices = share.Auto, share.MPS, share.MIG, share.Timeslice

func TestMode(t *testing.T) {
	for _, c := range []struct {
		asked, configured, current share.Mode
		safe                       bool
		want                       share.Mode
		told                       bool
	}{
		{auto, auto, "", false, slices, false},
		{"", "", "", true, mps, false},
		{auto, auto, mps, false, mps, true},
		{auto, auto, mps, true, mps, false},
		{auto, mps, mps, false, mps, false},
		{mps, auto, mps, false, mps, false},
		{auto, auto, slices, true, slices, false},
		{auto, mps, "", false, mps, false},
		{auto, mps, slices, false, slices, true},
		{auto, mig, "", false, slices, true},
		{auto, mps, mig, false, mig, false},
		{mps, slices, "", false, mps, false},
		{mps, auto, slices, true, slices, true},
		{mps, auto, mig, false, mig, true},
		{slices, mps, mps, true, slices, true},
		{mig, mig, "", false, "", false},
	} {
		in := Inputs{Job{Asked: c.asked, GRES: "shard", Share: 0.25}, Site{c.configured, c.safe}, c.current}
		choice, err := Choose(in)
		if choice.Mode != c.want || (choice.Notice != "") != c.told || (err != nil) != (c.want == "") {
			t.Errorf("%+v: %+v, %v", c, choice, err)
		}
		if mode, limit, admitted := Predict(in); mode != choice.Mode || limit != choice.ComputeLimit || admitted != (err == nil) {
			t.Errorf("%+v: predicted %s at %v, chose %+v", c, mode, limit, choice)
		}
	}
}

func TestLimitAndReason(t *testing.T) {
	safe, half := Site{MPSIsSafe: true}, &Advice{Mode: mps, Cap: 0.5, Reason: "it is light"}
	bursty := &Advice{Mode: slices, Cap: 0.5, Reason: "it is bursty", Bursty: true}
	for name, c := range map[string]struct {
		in     Inputs
		mode   share.Mode
		limit  float64
		reason string
	}{
		"time slices have no ceiling":     {Inputs{}, slices, 1, "faults apart"},
		"MPS holds a job to its share":    {Inputs{Site: safe}, mps, 0.25, "overlap"},
		"the job's own limit wins":        {Inputs{Job{Limit: 0.1, Advice: half}, safe, ""}, mps, 0.1, "it is light"},
		"the advised cap":                 {Inputs{Job{Advice: half}, safe, ""}, mps, 0.5, "it is light"},
		"which is never under the share":  {Inputs{Job{Advice: half, Share: 0.75}, safe, ""}, mps, 0.75, "it is light"},
		"and holds on others' MPS GPU":    {Inputs{Job{Advice: bursty}, safe, mps}, mps, 0.5, "50% of the GPU's compute"},
		"but not where the site sets MPS": {Inputs{Job{Advice: half}, Site{mps, true}, ""}, mps, 0.25, "site's setting"},
		"nor for --gres=mps":              {Inputs{Job{Advice: half, GRES: "mps"}, safe, ""}, mps, 0.25, "--gres=mps"},
		"advice cannot make MPS safe":     {Inputs{Job: Job{Advice: half}}, slices, 1, "faults apart"},
		"a bursty job is told why":        {Inputs{Job: Job{Advice: bursty}}, slices, 1, "it is bursty"},
		"no interposer, no time slices":   {Inputs{Job: Job{NoInterposer: true}}, mps, 0.25, "interposer"},
		"a job picked up keeps its cap":   {Inputs{Job{Advice: half, Earlier: mps}, safe, slices}, mps, 0.5, "running steps"},
		"an instance brings its own":      {Inputs{Job{Limit: 0.1}, safe, mig}, mig, 0, "MIG mode"},
	} {
		if c.in.GRES == "" {
			c.in.GRES = "shard"
		}
		c.in.Share = max(c.in.Share, 0.25)
		choice, err := Choose(c.in)
		if err != nil || choice.Mode != c.mode || choice.ComputeLimit != c.limit || !strings.Contains(choice.Reason, c.reason) {
			t.Errorf("%s: %+v, %v", name, choice, err)
		}
	}
}

func TestGPUMode(t *testing.T) {
	for _, c := range [][3]share.Mode{
		{"", slices, slices}, {mps, slices, mps}, {slices, mps, mps}, {mig, slices, mig},
		{share.Unenforced, slices, slices}, {slices, share.Unenforced, slices}, {"", share.Whole, share.Whole},
	} {
		if got := GPUMode(c[0], c[1]); got != c[2] {
			t.Errorf("%v: %s", c, got)
		}
	}
}

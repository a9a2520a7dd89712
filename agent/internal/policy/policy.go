// Package policy says what a site has decided for the jobs of a partition, QOS or account. It does no
// I/O. etc/cotenant_policy.lua makes the same choice at submission, from the filter's table.
package policy

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/share"
)

// Amount is a part of a GPU, as a fraction or as memory. The zero value is not set.
type Amount struct {
	Fraction float64
	Bytes    uint64
	Whole    bool // the GPU itself, and no share of it
	Auto     bool // what the job's history says
	DryRun   bool // with Auto: it is only recorded
}

// ParseAmount reads "25%", "20G", "whole", "auto" or "dry_run".
func ParseAmount(text string) (Amount, error) {
	switch word := strings.ToLower(text); {
	case word == "whole":
		return Amount{Whole: true}, nil
	case word == "auto":
		return Amount{Auto: true}, nil
	case word == "dry_run" || word == "dry-run":
		return Amount{Auto: true, DryRun: true}, nil
	case strings.HasSuffix(word, "%"):
		fraction, err := share.ParsePercent(text)
		return Amount{Fraction: fraction}, err
	}
	if bytes, err := share.ParseSize(text); err == nil && bytes >= share.MiB {
		return Amount{Bytes: bytes}, nil
	}
	return Amount{}, fmt.Errorf("%.40q is not a share: give a percentage, as in 25%%, or GPU memory with its unit, as in 20G", text)
}

// IsShare tells whether the amount is a fixed part of a GPU.
func (a Amount) IsShare() bool { return a.Fraction > 0 || a.Bytes > 0 }

// Count is how many of a GPU's perGPU shares a request for the amount gets.
func (a Amount) Count(perGPU int, memory share.Memory) int {
	const tolerance = 1e-9
	return max(int(math.Ceil(a.Fraction*float64(perGPU)-tolerance)), memory.CountFor(a.Bytes, perGPU))
}

// String is the amount as --gpu-share takes it.
func (a Amount) String() string {
	switch {
	case a.Whole:
		return "whole"
	case a.DryRun:
		return "dry_run"
	case a.Auto:
		return "auto"
	case a.Bytes > 0 && a.Bytes%share.GiB == 0:
		return fmt.Sprintf("%dG", a.Bytes/share.GiB)
	case a.Bytes > 0:
		return fmt.Sprintf("%dM", a.Bytes/share.MiB)
	default:
		return Percent(a.Fraction).String()
	}
}

// Percent is a fraction above 0 that is written as a percentage.
type Percent float64

func (p Percent) String() string { return strconv.FormatFloat(float64(100*p), 'f', -1, 32) + "%" }

// Terms are what a policy sets. A zero field is not set.
type Terms struct {
	OneGPU     Amount     `mapstructure:"one_gpu"`   // what a request for one GPU gets
	MaxShare   Amount     `mapstructure:"max_share"` // the largest share that a job may ask for
	FirstRun   Amount     `mapstructure:"first_run"` // what --gpu-share=auto gives a job with no history
	ExtendTime Factor     `mapstructure:"extend_time"`
	Mode       share.Mode `mapstructure:"mode"`  // for a job that names none
	Limit      Percent    `mapstructure:"limit"` // a ceiling on compute that a job can only lower

	IdleWarn   Patience `mapstructure:"idle_warn"`
	IdleCancel Patience `mapstructure:"idle_cancel"`

	// Guests says that the jobs may be guests, and that their GPUs take guests. OptOut lets them ask for --gpu-alone.
	Guests *bool `mapstructure:"guests" json:",omitzero"`
	OptOut *bool `mapstructure:"guests_opt_out" json:",omitzero"`
}

// Under returns these terms with those of a later policy laid over them.
func (t Terms) Under(later Terms) Terms {
	// More patience for some jobs must not leave them to be cancelled before their warning is due.
	if limits := t.IdleLimits(); limits.Cancel > 0 && later.IdleWarn >= t.IdleCancel {
		t.IdleCancel = later.IdleWarn + Patience(limits.Grace())
	}
	return Terms{
		OneGPU: cmp.Or(later.OneGPU, t.OneGPU), MaxShare: cmp.Or(later.MaxShare, t.MaxShare),
		FirstRun: cmp.Or(later.FirstRun, t.FirstRun), ExtendTime: cmp.Or(later.ExtendTime, t.ExtendTime),
		Mode: cmp.Or(later.Mode, t.Mode), Limit: cmp.Or(later.Limit, t.Limit),
		IdleWarn: cmp.Or(later.IdleWarn, t.IdleWarn), IdleCancel: cmp.Or(later.IdleCancel, t.IdleCancel),
		Guests: cmp.Or(later.Guests, t.Guests), OptOut: cmp.Or(later.OptOut, t.OptOut),
	}
}

// Ceiling is the limit on compute of a job that asked for one of its own. Each is 0 if there is none.
func (t Terms) Ceiling(asked float64) float64 {
	if t.Limit == 0 || t.Limit == 1 || asked > 0 && asked < float64(t.Limit) {
		return asked
	}
	return float64(t.Limit)
}

// Policy gives terms to the jobs that are in each of its lists that is not empty.
type Policy struct {
	Partition []string `mapstructure:"partition"`
	QOS       []string `mapstructure:"qos"`
	Account   []string `mapstructure:"account"`
	Terms     `mapstructure:",squash"`
}

// List is a site's policies. Later ones win, key by key.
type List []Policy

// For returns the terms of a job.
func (l List) For(partition, qos, account string) Terms {
	var terms Terms
	for _, p := range l {
		if admits(p.Partition, partition) && admits(p.QOS, qos) && admits(p.Account, account) {
			terms = terms.Under(p.Terms)
		}
	}
	return terms
}

func admits(names []string, name string) bool {
	return len(names) == 0 || slices.ContainsFunc(names, func(each string) bool { return strings.EqualFold(each, name) })
}

// SharesOneGPU tells whether any policy turns every request for one GPU into a share, srun's too.
func (l List) SharesOneGPU() bool {
	return slices.ContainsFunc(l, func(p Policy) bool { return p.OneGPU.IsShare() })
}

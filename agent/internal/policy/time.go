package policy

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/share"
)

const (
	maxFactor = 100
	// switchingMargin allows for what the GPU loses in going from one job to another. It can be generous,
	// since only time that was lost is given back.
	switchingMargin = 2
)

// Factor is the most by which a time limit is multiplied. 1 extends nothing, and 0 is not set.
type Factor float64

// ParseFactor reads "4", "1.5x" or "off".
func ParseFactor(text string) (Factor, error) {
	if number, err := strconv.ParseFloat(strings.TrimRight(strings.ToLower(text), "x× "), 64); err == nil {
		if number >= 1 && number <= maxFactor {
			return Factor(number), nil
		}
	} else if on, err := share.ParseSwitch(text); err == nil && !on {
		return 1, nil
	}
	return 0, fmt.Errorf("%.40q is not a factor: give the most by which a time limit is multiplied, from 1 to %d, or off", text, maxFactor)
}

// For is the factor of a job that holds a part of a GPU. Unless the site sets one, a job that asked for
// a whole GPU gets all that its guarantee can cost it, and any other nothing.
func (f Factor) For(by share.Sizer, part float64) Factor {
	switch {
	case f > 0:
		return f
	case by.IsImposed() && part > 0:
		return Factor(switchingMargin / part)
	default:
		return 1
	}
}

// Extend is the time limit of a job that asked for one, and has lost some time to its share.
func (f Factor) Extend(asked, lost time.Duration) time.Duration {
	return time.Duration(min(float64(asked+lost), float64(asked)*max(float64(f), 1)))
}

// LeastShare is the smallest share whose guarantee the factor makes up for.
func (f Factor) LeastShare() float64 {
	if f == 0 {
		return 0
	}
	return 1 / float64(f)
}

package policy

import (
	"fmt"
	"strings"
	"time"

	"cotenant/agent/share"
)

// Patience is for how long a job may leave its GPU idle. The zero value is not set.
type Patience time.Duration

// Never exempts the jobs of a later policy from an earlier one's limit.
const Never Patience = -1

// ParsePatience reads "30m", "2h" or "never".
func ParsePatience(text string) (Patience, error) {
	if on, err := share.ParseSwitch(text); strings.EqualFold(text, "never") || err == nil && !on {
		return Never, nil
	}
	// A bare number would be seconds here and minutes to Slurm, and the mistake would cancel jobs.
	length, err := share.ParseDuration(text)
	if err != nil || length < time.Second || strings.Trim(text, "0123456789.") == "" {
		return 0, fmt.Errorf("%.40q is not a time of a second or more: write it with its unit, as in 30m or 2h, or as never", text)
	}
	return Patience(length), nil
}

// IdleLimits say when an idle job is warned and cancelled. Each is 0 if it never is.
type IdleLimits struct{ Warn, Cancel time.Duration }

// Grace is the time from a warning to the cancel.
func (l IdleLimits) Grace() time.Duration { return l.Cancel - l.Warn }

// IdleLimits never cancels a job unwarned: with no earlier time for it, the warning comes half way.
func (t Terms) IdleLimits() IdleLimits {
	limits := IdleLimits{Warn: time.Duration(max(t.IdleWarn, 0)), Cancel: time.Duration(max(t.IdleCancel, 0))}
	switch {
	case t.IdleWarn == Never:
		return IdleLimits{}
	case limits.Cancel > 0 && (limits.Warn == 0 || limits.Warn >= limits.Cancel):
		limits.Warn = limits.Cancel / 2
	}
	return limits
}

// ShortestIdleWarning is 0 if no policy acts on idle jobs.
func (l List) ShortestIdleWarning() (shortest time.Duration) {
	for _, p := range l {
		if warn := p.IdleLimits().Warn; warn > 0 && (shortest == 0 || warn < shortest) {
			shortest = warn
		}
	}
	return shortest
}

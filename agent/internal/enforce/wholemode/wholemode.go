// Package wholemode serves jobs that hold whole cards. They have no limits, and are metered if the site asks for that.
package wholemode

import (
	"context"

	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/preload"
	"cotenant/agent/internal/roster"
	"cotenant/agent/meter"
	"cotenant/agent/share"
)

// Enforcer has no state.
type Enforcer struct{ enforce.Idle }

// Acquire adds the interposer if the site wants it.
func (Enforcer) Acquire(_ context.Context, j *roster.Job, grant *share.Grant) error {
	_, _ = preload.Attach(j, grant, meter.Settings{}) // Without it, NVML measures the job.
	return nil
}

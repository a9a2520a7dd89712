package meter

import "time"

// Unattended is how long ago the scheduler's last order ran out, or 0 if the job never had one.
func (p *Page) Unattended() time.Duration {
	var since time.Duration
	// Read reports a damaged page.
	_ = p.access(func(l *layout) {
		if until := duration(l.leaseUntil.Load()); until > 0 {
			since = max(monotonic()-until, 0)
		}
	})
	return since
}

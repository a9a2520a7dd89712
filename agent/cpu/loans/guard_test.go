package loans

import (
	"path/filepath"
	"testing"
	"time"
)

func TestGuardEndsLoans(t *testing.T) {
	for name, agent := range map[string]struct {
		patience time.Duration
		fail     func(*guard)
	}{
		"when the agent dies":   {time.Hour, (*guard).stop},
		"when the agent stalls": {10 * time.Millisecond, func(g *guard) { <-g.ended }}, // its lease stays open
	} {
		t.Run(name, func(t *testing.T) {
			loans := filepath.Join(t.TempDir(), "a name; with $signs")
			loan := filepath.Join(loans, "job_1")
			write(t, filepath.Join(loan, cpusFile), "0-5")
			write(t, filepath.Join(loan, "own", cpusFile), "0,4\n")
			g, err := startGuard(loans, agent.patience)
			if err != nil {
				t.Fatal(err)
			}
			agent.fail(g)
			if cpus, _ := read(loan, cpusFile); cpus != "0,4" {
				t.Errorf("the borrower has %s", cpus)
			}
			if g.renew() {
				t.Error("the agent is not told that its loans have ended")
			}
		})
	}
}

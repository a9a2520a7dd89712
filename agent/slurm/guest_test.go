package slurm

import (
	"testing"
	"time"
)

func TestSlurmsPauseIsToldFromAnOwnersStartTime(t *testing.T) {
	submit := time.Now()
	for seconds, want := range map[time.Duration]bool{121: true, 120: true, 119: false, 122: false, 0: false} {
		job := Job{Eligible: submit.Add(seconds * time.Second)}
		if job.Submit = submit; RequeueRulesOf(nil).IsPaused(job) != want {
			t.Errorf("a start %d s after the requeue is taken for Slurm's pause: %t", seconds, !want)
		}
	}
}

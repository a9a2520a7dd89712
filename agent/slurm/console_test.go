package slurm

import (
	"context"
	"errors"
	"os/exec"
	"testing"
	"time"
)

// scripted answers as scontrol does at its prompt, with these lines for any job.
func scripted(t *testing.T, lines string) *session {
	const script = `while printf 'scontrol: ' && read -r show what name; do
		echo "$show $what $name"
		if [ "$what" = job ]; then printf '%s' "$1"; else echo "$name"; fi
	done`
	s, err := startSession(exec.Command("sh", "-c", script, "sh", lines))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.close)
	return s
}

func TestASessionsAnswers(t *testing.T) {
	const job = "JobId=7 JobName=a\nscontrol: show hostnames x\nx\nInvalid job id\n   UserId=b\n\n"
	for printed, want := range map[string]func(string, error) bool{
		job: func(text string, err error) bool { return text == job && err == nil },
		"scontrol: warning: an old setting\n" + job:                                     func(text string, err error) bool { return text == job && err == nil },
		"slurm_load_jobs error: Invalid job id specified\n":                             func(_ string, err error) bool { return isNoJob(err) },
		"slurm_load_jobs error: Unable to contact slurm controller (connect failure)\n": func(_ string, err error) bool { return IsAway(err) },
		"slurm_load_jobs error: Incompatible versions of client and server code\n":      func(_ string, err error) bool { return errors.Is(err, errNoConsole) },
	} {
		s := scripted(t, printed)
		for range 2 {
			if text, err := s.showJob("7"); !want(text, err) {
				t.Errorf("%q was read as %q, %v", printed, text, err)
			}
		}
	}
}

func TestAnScontrolThatHoldsBackItsOutputIsNotUsed(t *testing.T) {
	s, err := startSession(exec.Command("sh", "-c", "exec cat 3>&1 >/dev/null"))
	if err != nil {
		t.Fatal(err)
	}
	defer s.close()
	if _, err := s.ask("", 10*time.Millisecond); err == nil {
		t.Error("silence passed for a greeting")
	}
	if _, err := new(console).showJob(context.Background(), "7"); !errors.Is(err, errNoConsole) {
		t.Errorf("a console that never opened gave %v", err)
	}
}

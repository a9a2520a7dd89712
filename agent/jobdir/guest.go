package jobdir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"cotenant/agent/share"
)

// The files here are shared with spank/escort.c, which ends a guest's steps and requeues it.

// GuestTimeout is how long a guest outlasts an agent that has stopped renewing its lease.
const GuestTimeout = 3 * time.Second

func (d Dir) guest() string     { return filepath.Join(string(d), "guest") }
func (d Dir) unmetered() string { return filepath.Join(string(d), "unmetered") }
func (d Dir) lease() string     { return filepath.Join(string(d), "lease") }
func (d Dir) leave() string     { return filepath.Join(string(d), "leave") }

// SetHostsGuests says whether the node may have guests. The plugin then asks about every job with a GPU.
func SetHostsGuests(runDir string, hosts bool) error {
	path := filepath.Join(runDir, "guests")
	if !hosts {
		return os.RemoveAll(path)
	}
	return os.WriteFile(path, nil, 0o600)
}

// MarkExpectedGuest says that the job's steps may start only as a guest's, even if they do not bring the option.
func (d Dir) MarkExpectedGuest() error { return os.WriteFile(d.guest(), nil, 0o600) }

// IsExpectedGuest tells whether MarkExpectedGuest was called.
func (d Dir) IsExpectedGuest() bool { return exists(d.guest()) }

// WriteLease marks a guest, and says how long it has between its warning and its end.
func (d Dir) WriteLease(grace time.Duration) error { return writeJSON(d.lease(), grace.Milliseconds()) }

// RenewLease lets a guest stay for another GuestTimeout.
func (d Dir) RenewLease() error {
	now := time.Now()
	return os.Chtimes(d.lease(), now, now)
}

// IsGuest tells whether the job was admitted as a guest.
func (d Dir) IsGuest() bool { return exists(d.lease()) }

// OrderToLeave sends a guest away, unless that has been done. Its steps print the message, and are killed after the grace.
func (d Dir) OrderToLeave(why share.Departure, grace time.Duration, message string) error {
	draft := fmt.Sprintf("%s.%d", d.leave(), os.Getpid())
	defer os.Remove(draft)
	if err := os.WriteFile(draft, fmt.Appendf(nil, "%d %s %s", grace.Milliseconds(), why, message), 0o600); err != nil {
		return err
	}
	if err := os.Link(draft, d.leave()); !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

// Departure is why the guest was sent away, or empty if it was not.
func (d Dir) Departure() share.Departure {
	text, _ := os.ReadFile(d.leave())
	if words := strings.Fields(string(text)); len(words) > 1 {
		return share.Departure(words[1])
	}
	return ""
}

// MarkUnmetered says that some of the job's processes use its GPUs without the interposer, or may.
func (d Dir) MarkUnmetered() error { return os.WriteFile(d.unmetered(), nil, 0o600) }

// IsUnmetered tells whether MarkUnmetered was called.
func (d Dir) IsUnmetered() bool { return exists(d.unmetered()) }

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

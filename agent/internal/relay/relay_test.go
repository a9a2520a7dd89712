package relay

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"cotenant/agent/meter"
)

// A new agent may pick an owner up before its guest, while the owner waits for the guest's memory.
func TestAnOwnerKeepsWhatAnEarlierAgentToldIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "meter")
	page, err := meter.Create(path, os.Getuid(), meter.Settings{Cards: [meter.Cards]string{"GPU-11111111-2222-3333-4444-555555555555"}})
	if err != nil {
		t.Fatal(err)
	}
	_, told := page.Meet(0, meter.Company{Lasts: time.Minute, GuestJob: 7, GuestBytes: 1 << 30})
	before, readBefore := os.ReadFile(path)
	New(func() {}).AddOwner(page, 0)
	after, readAfter := os.ReadFile(path)
	if err := errors.Join(told, readBefore, readAfter, page.Close()); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(before, after) {
		t.Error("the owner's page was changed")
	}
}

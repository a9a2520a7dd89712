package meter

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"
)

func create(t testing.TB, s Settings) *Page {
	t.Helper()
	page, err := Create(filepath.Join(t.TempDir(), "page"), os.Getuid(), s)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { page.Close() })
	return page
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheLayoutEqualsTheCHeader(t *testing.T) {
	facts := map[string]any{
		"PAGE_MAGIC": pageMagic, "STALE_NS": staleTime, "GATE_HOLD": gateHold, "GATE_PACE": gatePace,
		"GATE_RING": gateRing, "GATE_CALL": gateCall, "FIRST_RELEASE_SLOTS": firstReleaseSlots, "DYING": dying, "ACKNOWLEDGED": acknowledged,
		"CAN_LEND": canLend,
	}
	capital := regexp.MustCompile(`[A-Z]+`)
	for name, mirror := range map[string]reflect.Type{
		"page": reflect.TypeFor[layout](), "slot": reflect.TypeFor[slot](), "annex": reflect.TypeFor[annex](), "masks": reflect.TypeFor[masks](),
		"card": reflect.TypeFor[card](),
	} {
		facts["sizeof(struct "+name+")"] = mirror.Size()
		for field := range mirror.Fields() {
			if member := strings.ToLower(capital.ReplaceAllString(field.Name, "_$0")); member != "_" {
				facts[fmt.Sprintf("offsetof(struct %s, %s)", name, member)] = field.Offset
				facts[fmt.Sprintf("sizeof(((struct %s *)0)->%s)", name, member)] = field.Type.Size()
			}
		}
	}
	source := []string{"#include <stddef.h>", `#include "page.h"`}
	for expression, value := range facts {
		source = append(source, fmt.Sprintf(`_Static_assert(%s == %d, "%[1]s");`, expression, value))
	}
	compiler := exec.Command("cc", "-fsyntax-only", "-I../interposer", "-xc", "-")
	compiler.Stdin = strings.NewReader(strings.Join(source, "\n"))
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func TestCountsOutliveTheAgentButNotANewJob(t *testing.T) {
	page := create(t, Settings{})
	must(t, page.access(func(l *layout) { l.pendingNs.Store(uint64(5 * time.Second)) }))
	must(t, page.Command(Order{}, Waits{Behind: time.Second, Held: 2 * time.Second}))
	must(t, page.Close())
	if _, err := page.Read(); !errors.Is(err, os.ErrClosed) {
		t.Errorf("reading a closed page: %v", err)
	}

	reopened, err := Open(page.Path(), Settings{})
	must(t, err)
	defer reopened.Close()
	if r, err := reopened.Read(); err != nil || r.Busy != 4*time.Second || r.Waited != 3*time.Second {
		t.Errorf("after a restart: %+v, %v", r, err)
	}

	fresh, err := Create(page.Path(), os.Getuid(), Settings{})
	must(t, err)
	defer fresh.Close()
	if r, err := fresh.Read(); err != nil || r != (Reading{}) {
		t.Errorf("a new page: %+v, %v", r, err)
	}
}

func TestATruncatedPageIsReportedAndMended(t *testing.T) {
	page := create(t, Settings{MemoryLimit: 7})
	must(t, os.Truncate(page.Path(), 0))
	page.Acknowledge(1)
	_, activityErr := page.Activity()
	commandErr := page.Command(Order{Hold: true}, Waits{})
	_, readErr := page.Read()
	for _, err := range []error{activityErr, commandErr, readErr} {
		if !errors.Is(err, ErrDamaged) {
			t.Errorf("got %v, want ErrDamaged", err)
		}
	}
	must(t, page.access(func(l *layout) {
		if l.memoryLimit.Load() != 7 {
			t.Error("the limit was not put back")
		}
	}))
}

func FuzzAnyContentReadsAsSomethingSane(f *testing.F) {
	f.Add([]byte{0xff})
	f.Add([]byte{1, 0, 0, 0, 0, 0, 0, 0})
	f.Add([]byte("garbage"))
	f.Fuzz(func(t *testing.T, pattern []byte) {
		if len(pattern) == 0 {
			return
		}
		page := create(t, Settings{})
		for i := range page.memory {
			page.memory[i] = pattern[i%len(pattern)]
		}
		_, _ = page.Read() // mends the page
		r, err := page.Read()
		if err != nil || r.Busy < 0 || r.Waited < 0 || r.Processes != 0 || r.MemoryUsed != 0 || page.Dying() != nil {
			t.Errorf("%+v, %v, dying %v", r, err, page.Dying())
		}
	})
}

package totals

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/fleet/fleettest"
)

type spec = fleettest.Spec

func sumUp(t *testing.T, dump string, since, until time.Time) Summary {
	t.Helper()
	builder := NewBuilder(since, until, 3)
	if err := (&fleet.Source{Dump: strings.NewReader(dump)}).Each(t.Context(), fleet.Filter{}, builder.Add); err != nil {
		t.Fatal(err)
	}
	return builder.Summary()
}

func dumpOf(specs ...spec) string {
	dump := fleettest.Header + "\n"
	for i, s := range specs {
		s.ID = uint32(i + 1)
		dump += fleettest.Row(fleettest.Run(s)) + "\n"
	}
	return dump
}

func madeUp(t *testing.T, jobs int) string {
	t.Helper()
	var dump strings.Builder
	if err := fleettest.WriteDump(&dump, jobs); err != nil {
		t.Fatal(err)
	}
	return dump.String()
}

func brief(t *Totals) string {
	format := unknownOr(func(hours float64) string { return fmt.Sprintf("%.2f", hours) })
	return fmt.Sprintf("held %s used %s saved %s", format(t.Held), format(t.Used), format(t.Saved))
}

func TestHours(t *testing.T) {
	const h = time.Hour
	quarter := spec{Shards: 2, Length: 4 * h, Busy: 0.1}
	for name, test := range map[string]struct{ dump, want string }{
		"four together": {dumpOf(quarter, quarter, quarter, quarter), "held 4.00 used 1.60 saved 12.00"},
		"alone":         {dumpOf(quarter), "held 1.00 used 0.40 saved 0.00"},
		"on two GPUs":   {dumpOf(quarter, spec{GPU: 1, Shards: 2, Length: 4 * h}), "held 2.00 used 0.40 saved 0.00"},
		"overlapping":   {dumpOf(quarter, spec{Shards: 2, Offset: 3 * h, Length: 4 * h}), "held 2.00 used 0.40 saved 1.00"},
		"capped, alone": {dumpOf(spec{Shards: 2, Mode: share.MPS, Length: 4 * h, Busy: 1}), "held 1.00 used 1.00 saved -3.00"},
		"whole":         {dumpOf(spec{Length: 2 * h, Busy: 0.5}), "held 2.00 used 1.00 saved 0.00"},
		"not measured":  {dumpOf(spec{Length: 2 * h, Busy: -1}), "held 2.00 used unknown saved 0.00"},
		"no summary":    {"JobID|Elapsed|AllocTRES\n1|02:00:00|gres/gpu=4\n", "held 8.00 used unknown saved 0.00"},
		"unsized share": {"JobID|Elapsed|AllocTRES\n1|02:00:00|gres/shard=4\n", "held unknown used unknown saved unknown"},
	} {
		if got := brief(sumUp(t, test.dump, time.Time{}, time.Time{}).Total); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
	window := sumUp(t, dumpOf(quarter, quarter), fleettest.Epoch.Add(h), fleettest.Epoch.Add(3*h))
	if got := brief(window.Total); got != "held 1.00 used 0.40 saved 2.00" {
		t.Errorf("in a window of half the run: %s", got)
	}
}

func TestOnlyWhatWasMeasuredIsWaste(t *testing.T) {
	s := sumUp(t, dumpOf(spec{Length: 100 * time.Hour, Busy: -1}, spec{Length: time.Hour, Busy: 0.5}, spec{Length: time.Hour, MemoryGiB: 1}), time.Time{}, time.Time{})
	if len(s.Wasters) != 2 || s.Wasters[0].DisplayID != "3" || s.Wasters[0].Advice == "" || *s.Total.ShareUsed() != 0.25 || !strings.HasPrefix(s.Caveats()[0], "Use was measured for 2%") {
		t.Errorf("wasters %+v, caveats %q", s.Wasters, s.Caveats())
	}
}

func TestEveryGroupingAddsUpToTheTotal(t *testing.T) {
	s := sumUp(t, madeUp(t, 2000), time.Time{}, time.Time{})
	check := func(name string, got, want float64) {
		if math.Abs(got-want) > 1e-6*want || want <= 0 {
			t.Errorf("%s: %v, and %v in all", name, got, want)
		}
	}
	for _, section := range s.sections(math.MaxInt) {
		var jobs, held, used, saved, energy float64
		for _, group := range section.Groups {
			jobs, held, used, saved, energy = jobs+float64(group.Jobs), held+*group.Held, used+*group.Used, saved+*group.Saved, energy+*group.Energy
		}
		check(section.Title+" jobs", jobs, 2000)
		check(section.Title+" held", held, *s.Total.Held)
		check(section.Title+" used", used, *s.Total.Used)
		check(section.Title+" saved", saved, s.Sharing.Alone()-s.Sharing.Occupied)
		check(section.Title+" energy", energy, *s.Total.Energy)
	}
	var held float64
	for _, interval := range s.Timeline {
		held += interval.Held * interval.Seconds / hour
	}
	check("timeline", held, *s.Total.Held)
}

func pageOf(t *testing.T, dump string) string {
	t.Helper()
	var page bytes.Buffer
	if err := sumUp(t, dump, time.Time{}, time.Time{}).WriteHTML(&page, 10); err != nil {
		t.Fatal(err)
	}
	return page.String()
}

func TestThePageStandsAloneWhateverItIsGiven(t *testing.T) {
	for _, dump := range []string{
		dumpOf(), "JobID|AllocTRES\n1|gres/shard=4\n", dumpOf(spec{Shards: 1}), dumpOf(spec{Length: time.Second}), dumpOf(spec{Length: 900 * 24 * time.Hour}),
		strings.NewReplacer("train", "<script>", "physics", `"><img src=x>`).Replace(madeUp(t, 20)),
	} {
		if found := regexp.MustCompile(`<script|<img|<link|https?:|url\(|NaN|Inf|ZgotmplZ`).FindString(pageOf(t, dump)); found != "" {
			t.Errorf("%.200q: the page has %q", dump, found)
		}
	}
}

// measureLayout runs in the browser, and puts what it finds in the title.
const measureLayout = `<script>
const box = element => element.getBoundingClientRect(), all = selector => [...document.querySelectorAll(selector)];
const strays = all('td .bar i').filter(bar => box(bar).left < box(bar.closest('td')).left || box(bar).right > box(bar.closest('td')).right + 1);
document.title = JSON.stringify({
  plots: all('svg path').filter(path => box(path).width > 500 && box(path).height > 20).length,
  strays: strays.length, bars: all('td .bar i').length > 0,
  sideways: document.documentElement.scrollWidth > innerWidth,
  held: document.querySelector('#held b').innerText,
});
</script>`

func TestThePageInABrowser(t *testing.T) {
	chromium, err := exec.LookPath("chromium")
	if err != nil {
		t.Skip("chromium is not installed")
	}
	dump, dir := madeUp(t, 2000), t.TempDir()
	page := strings.Replace(pageOf(t, dump), "default-src 'none';", "default-src 'none'; script-src 'unsafe-inline';", 1) + measureLayout
	path := filepath.Join(dir, "page.html")
	if err := os.WriteFile(path, []byte(page), 0o644); err != nil {
		t.Fatal(err)
	}
	for _, size := range []string{"1200,900", "500,900"} {
		args := []string{"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
			"--disable-sync", "--user-data-dir=" + filepath.Join(dir, size), "--window-size=" + size, "--dump-dom", "file://" + path}
		if os.Geteuid() == 0 {
			args = append(args, "--no-sandbox")
		}
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		dom, err := exec.CommandContext(ctx, chromium, args...).Output()
		cancel()
		got := regexp.MustCompile(`<title>.*</title>`).Find(dom)
		want := fmt.Sprintf(`<title>{"plots":3,"strays":0,"bars":true,"sideways":false,"held":"%.0f"}</title>`, *sumUp(t, dump, time.Time{}, time.Time{}).Total.Held)
		if err != nil || string(got) != want {
			t.Errorf("at %s: got %s, %v; want %s", size, got, err, want)
		}
	}
}

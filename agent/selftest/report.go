package selftest

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Status is how a check ended.
type Status string

// The ways in which a check can end.
const (
	Passed   Status = "pass"
	Failed   Status = "fail"
	Skipped  Status = "skipped"
	Observed Status = "observed" // it ran, and there is no right answer or none was judged
)

// Origin says where a report's figures come from.
type Origin string

// The origins of figures.
const (
	Measured   Origin = "measured"
	Emulated   Origin = "emulated"
	Unverified Origin = "unverified" // the driver is known neither for NVIDIA's nor for the emulator
)

// Report holds nothing that names a host, a user, a path of theirs or a particular GPU.
type Report struct {
	Format   int       `json:"format"`
	Revision *string   `json:"revision"` // of cotenant
	Started  time.Time `json:"started"`
	Seconds  float64   `json:"seconds"`
	Quick    bool      `json:"quick"`
	Complete bool      `json:"complete"` // every chosen check had its turn

	Kernel string `json:"kernel"` // without the local suffix
	Arch   string `json:"arch"`
	CPUs   int    `json:"cpus"`
	Root   bool   `json:"root"`

	Driver Driver         `json:"driver"`
	GPUs   []GPU          `json:"gpus"`
	Checks []Result       `json:"checks"`
	Totals map[Status]int `json:"totals"`
}

// Driver is the NVML that was loaded.
type Driver struct {
	Version  *string `json:"version"`
	Library  *string `json:"library"`
	Figures  Origin  `json:"figures"`
	Evidence string  `json:"evidence,omitempty"`
}

// GPU is one of the machine's, tested or not.
type GPU struct {
	Index         int    `json:"index"`
	Name          string `json:"name"`
	MemoryBytes   uint64 `json:"memory_bytes"`
	ReservedBytes uint64 `json:"reserved_bytes"`
	MIG           bool   `json:"mig"`
	Exclusive     bool   `json:"exclusive"`
	InUse         bool   `json:"in_use"`
	Tested        bool   `json:"tested"`
}

// Result is one check on one GPU.
type Result struct {
	Name    string   `json:"name"`
	GPU     *int     `json:"gpu"`
	Assumes string   `json:"assumes"`
	Status  Status   `json:"status"`
	Reason  string   `json:"reason,omitempty"`
	Seconds float64  `json:"seconds"`
	Seen    []string `json:"seen"`
	Figures []Figure `json:"figures"`
	Raw     []string `json:"raw"`
}

// Figure is a number, whose origin is the report's.
type Figure struct {
	Name  string   `json:"name"`
	Value *float64 `json:"value"`
	Unit  string   `json:"unit"`
}

// NewReport describes this machine, and has no checks yet.
func NewReport(quick bool) *Report {
	var system unix.Utsname
	_ = unix.Uname(&system) // cannot fail
	kernel, _, _ := strings.Cut(unix.ByteSliceToString(system.Release[:]), "-")
	report := &Report{
		Format: 1, Started: time.Now().UTC(), Quick: quick, Driver: Driver{Figures: Unverified}, GPUs: []GPU{},
		Kernel: kernel, Arch: runtime.GOARCH, CPUs: runtime.NumCPU(), Root: unix.Geteuid() == 0,
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range build.Settings {
			if setting.Key == "vcs.revision" {
				report.Revision = &setting.Value
			}
		}
	}
	return report
}

// Finish counts the results, and stops the clock.
func (r *Report) Finish(complete bool) {
	r.Complete, r.Seconds = complete, time.Since(r.Started).Round(time.Millisecond).Seconds()
	r.Totals = map[Status]int{Passed: 0, Failed: 0, Skipped: 0, Observed: 0}
	for _, result := range r.Checks {
		r.Totals[result.Status]++
	}
}

// OK tells whether the run came to its end with no failure.
func (r *Report) OK() bool { return r.Complete && r.Totals[Failed] == 0 }

// Summary is the verdict in a line.
func (r *Report) Summary() string {
	summary := fmt.Sprintf("%d passed, %d failed, %d observed, %d skipped in %.0f s. Figures are %s.",
		r.Totals[Passed], r.Totals[Failed], r.Totals[Observed], r.Totals[Skipped], r.Seconds, r.Driver.Figures)
	if !r.Complete {
		summary += " The run is INCOMPLETE."
	}
	return summary
}

// Line is the result in short: its status, name, figures and reason.
func (r Result) Line() string {
	var details []string
	for _, figure := range r.Figures {
		details = append(details, figure.String())
	}
	if r.Status == Failed || r.Status == Skipped || len(details) == 0 {
		details = []string{r.Reason}
	}
	return strings.TrimSpace(fmt.Sprintf("%-9s %-22s %s", r.Status, r.Name, strings.Join(details, "; ")))
}

func (f Figure) String() string {
	if f.Value == nil {
		return f.Name + " unknown"
	}
	text := f.Name + " " + strconv.FormatFloat(*f.Value, 'f', -1, 64) + " " + f.Unit
	return strings.TrimSpace(strings.Replace(text, " %", "%", 1))
}

// Text is the whole report, for people.
func (r *Report) Text() string {
	var out strings.Builder
	or := func(text *string) string {
		if text == nil {
			return "unknown"
		}
		return *text
	}
	fmt.Fprintf(&out, "cotenant selftest, revision %s, %s\n%s\n\n", or(r.Revision), r.Started.Format(time.RFC3339), r.Summary())
	fmt.Fprintf(&out, "Linux %s, %s, %d CPUs, root: %t, quick: %t\n", r.Kernel, r.Arch, r.CPUs, r.Root, r.Quick)
	fmt.Fprintf(&out, "Driver %s (%s): %s\n", or(r.Driver.Version), or(r.Driver.Library), r.Driver.Evidence)
	for _, g := range r.GPUs {
		fmt.Fprintf(&out, "GPU %d: %s, %d MiB, MIG mode: %t, exclusive: %t, in use: %t, tested: %t\n",
			g.Index, g.Name, g.MemoryBytes>>20, g.MIG, g.Exclusive, g.InUse, g.Tested)
	}
	for _, result := range r.Checks {
		fmt.Fprintf(&out, "\n%s %s", strings.ToUpper(string(result.Status)), result.Name)
		if result.GPU != nil {
			fmt.Fprintf(&out, " on GPU %d", *result.GPU)
		}
		fmt.Fprintf(&out, "\n  assumes: %s\n", result.Assumes)
		if result.Reason != "" {
			fmt.Fprintf(&out, "  because: %s\n", result.Reason)
		}
		for _, seen := range result.Seen {
			fmt.Fprintf(&out, "  seen: %s\n", seen)
		}
		for _, figure := range result.Figures {
			fmt.Fprintf(&out, "  %s: %s\n", r.Driver.Figures, figure)
		}
		for _, raw := range result.Raw {
			fmt.Fprintf(&out, "    | %s\n", raw)
		}
	}
	return out.String()
}

package fleet

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"cotenant/agent/slurm"
)

func jobstatsRecord(t testing.TB, text string) string {
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	if _, err := writer.Write([]byte(text)); err != nil || writer.Close() != nil {
		t.Fatal("cannot pack", err)
	}
	return "JS1:" + base64.StdEncoding.EncodeToString(packed.Bytes())
}

func TestJobstatsGivesTheUseOfWholeGPUs(t *testing.T) {
	node := func(busy string) string {
		return `{"gpu_utilization": {` + busy + `}, "gpu_used_memory": {"2": 10}, "gpu_total_memory": {"2": 80}, "cpus": 4}`
	}
	one := jobstatsRecord(t, `{"nodes": {"a": `+node(`"2": 25.0`)+`}}`)
	for name, c := range map[string]struct {
		gres, comment, want string
		warns               bool
	}{
		"one GPU":              {"gpu=1", one, "0.25 10 80", false},
		"among other words":    {"gpu=1", "see ticket 7; " + one + " checked", "0.25 10 80", false},
		"two nodes":            {"gpu=2", jobstatsRecord(t, `{"nodes": {"a": `+node(`"2": 0`)+`, "b": `+node(`"2": 100`)+`}}`), "0.5 20 160", false},
		"a GPU is missing":     {"gpu=2", one, "- - -", false},
		"MIG":                  {"gpu=1", jobstatsRecord(t, `{"nodes": {"a": `+node("")+`}}`), "- 10 80", false},
		"an impossible figure": {"gpu=1", jobstatsRecord(t, `{"nodes": {"a": `+node(`"2": 250`)+`}}`), "- 10 80", false},
		"a share":              {"shard=2", one, "- - -", false},
		"too short to measure": {"gpu=1", "JS1:Short", "- - -", false},
		"cut short":            {"gpu=1", one[:len(one)/2], "- - -", true},
		"without end":          {"gpu=1", jobstatsRecord(t, strings.Repeat(" ", maxJobstats)+"{}"), "- - -", true},
	} {
		for _, field := range []string{"", "Comment"} {
			dump := "JobID|State|Elapsed|AllocTRES|AdminComment|Comment\n7|COMPLETED|10:00|gres/" + c.gres + "|" + c.comment + "|\n"
			var got []string
			warned := false
			source := Source{Dump: strings.NewReader(dump), CommentField: field, Warn: func(string) { warned = true }}
			err := source.Each(t.Context(), Filter{}, func(job Job) {
				figures := job.Figures()
				for _, figure := range []*float64{figures.Busy, figures.MemoryPeak, figures.MemoryLimit} {
					if got = append(got, "-"); figure != nil {
						got[len(got)-1] = fmt.Sprint(*figure)
					}
				}
			})
			if err != nil || strings.Join(got, " ") != c.want || warned != c.warns {
				t.Errorf("%s, with summaries in %q: got %v, %v, and a warning is %t", name, field, got, err, warned)
			}
		}
	}
}

// FuzzJobstats changes the record both before and after it is packed.
func FuzzJobstats(f *testing.F) {
	const figures = `{"nodes": {"a": {"gpu_utilization": {"0": 25.5}, "gpu_used_memory": {"0": 1e9}, "gpu_total_memory": {"0": 8e10}}}}`
	f.Add(figures)
	f.Add(jobstatsRecord(f, figures))
	f.Fuzz(func(t *testing.T, text string) {
		for _, comment := range []string{text, jobstatsRecord(t, text)} {
			r := slurm.Record{AdminComment: comment, Alloc: slurm.TRES{GPUs: 1}}
			_ = addJobstats(&r)
			if busy := orZero(r.GPUBusy); !(busy >= 0 && busy <= 1 && orZero(r.GPUMemoryPeak) >= 0) || r.GPUMemoryHeld != nil && *r.GPUMemoryHeld <= 0 {
				t.Errorf("a record makes no sense: %+v", r)
			}
		}
	})
}

package slurm

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
)

const cleanDump = `JobID|JobIDRaw|JobName|User|State|Start|Elapsed|NodeList|AllocTRES
41|41|résumé|ada|COMPLETED|2026-03-01T10:05:00|02:00:00|n1|cpu=4,gres/gpu:a100=1,gres/gpu=1,mem=32G,node=1
41.batch|41.batch|batch||COMPLETED|2026-03-01T10:05:00|02:00:00|n1|cpu=4,gres/gpu=1
42_3|45|sweep|bob|CANCELLED by 1001|2026-03-13T10:00:10|1-01:00:00|n[1,3]|cpu=8,gres/shard=4,node=2
`

func readDump(t *testing.T, text string) (records []Record, badLines []int) {
	t.Helper()
	dump := Dump{BadRow: func(line int, _ error) { badLines = append(badLines, line) }}
	if err := dump.Read(strings.NewReader(text), func(r Record) error { records = append(records, r); return nil }); err != nil {
		t.Fatal(err)
	}
	return records, badLines
}

func eachDumpLine(change func(fields []string) string) string {
	var text string
	for line := range strings.Lines(cleanDump) {
		text += change(strings.Split(strings.TrimSpace(line), "|")) + "\n"
	}
	return text
}

func TestDumpReadsAsPeopleSaveIt(t *testing.T) {
	want := []Record{
		{
			JobID: 41, DisplayID: "41", Name: "résumé", User: "ada", State: "COMPLETED", NodeList: "n1", ElapsedSeconds: new(7200.0),
			Start: time.Date(2026, 3, 1, 10, 5, 0, 0, time.Local), Alloc: TRES{CPUs: 4, Nodes: 1, Memory: 32 << 30, GPUs: 1, GPUType: "a100"},
		},
		{
			JobID: 45, DisplayID: "42_3", Name: "sweep", User: "bob", State: "CANCELLED", NodeList: "n[1,3]", ElapsedSeconds: new(90000.0),
			Start: time.Date(2026, 3, 13, 10, 0, 10, 0, time.Local), Alloc: TRES{CPUs: 8, Nodes: 2, Shards: 4},
		},
	}
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(cleanDump)
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	fmt.Fprint(zipper, cleanDump)
	zipper.Close()
	for name, text := range map[string]string{
		"clean":          cleanDump,
		"BOM and CRLF":   "\ufeff" + strings.ReplaceAll(cleanDump, "\n", "\r\n"),
		"CR":             strings.ReplaceAll(cleanDump, "\n", "\r"),
		"UTF-16":         utf16,
		"gzip":           zipped.String(),
		"Latin-1":        strings.ReplaceAll(cleanDump, "é", "\xe9"),
		"title":          "$ sacct -P -o JobID,JobName,AllocTRES\n\n" + cleanDump + "\n\n",
		"twice":          cleanDump + cleanDump,
		"sacct -p":       strings.ReplaceAll(cleanDump, "\n", "|\n"),
		"long delimiter": strings.ReplaceAll(cleanDump, "|", "|#"),
		"tabs":           strings.ReplaceAll(cleanDump, "|", "\t"),
		"bare commas":    strings.ReplaceAll(cleanDump, "|", ","),
		"padded":         strings.ReplaceAll(cleanDump, "|", " | "),
		"other names":    strings.Replace(cleanDump, "JobID|JobIDRaw|JobName", "job id|JOB_ID_RAW|jobname", 1),
		"float raw ids":  strings.NewReplacer("41|41|", "41|41.0|", "|45|", "|4.5E+01|").Replace(cleanDump),
		"quoted CSV":     eachDumpLine(func(f []string) string { return `"` + strings.Join(f, `","`) + `"` }),
		"reversed":       eachDumpLine(func(f []string) string { slices.Reverse(f); return strings.Join(f, ";") }),
	} {
		t.Run(name, func(t *testing.T) {
			got, bad := readDump(t, text)
			if diff := cmp.Diff(want, got); diff != "" || len(bad) > 0 {
				t.Errorf("bad lines %v; %s", bad, diff)
			}
		})
	}
}

func TestDumpKeepsAUsersTextInItsColumn(t *testing.T) {
	for _, name := range []string{"a|b", "|||", "a\nb", "a|b\n\nc|d", `say "hi`} {
		records, bad := readDump(t, strings.Replace(cleanDump, "résumé", name, 1))
		if len(records) != 2 || len(bad) > 0 || records[0].Name != name || records[0].User != "ada" {
			t.Errorf("%q: bad lines %v, records %+v", name, bad, records)
		}
	}
}

func TestDumpNamesBadRowsAndReadsOn(t *testing.T) {
	rows := strings.SplitAfter(cleanDump, "\n")
	for _, damage := range []string{
		"43|43|cut short\n", "garbage\n", strings.Replace(rows[1], "gpu=1", "gpu=many", 1), strings.Replace(rows[1], "gpu=1", "gpu=-1", 1),
		strings.Replace(rows[1], "2026-03-01T", "03/01/2026 ", 1), strings.Replace(rows[1], "02:00:00", "nan:00", 1), "x" + rows[1],
	} {
		records, bad := readDump(t, rows[0]+damage+damage+rows[3])
		if len(records) != 1 || records[0].JobID != 45 || !slices.Equal(bad, []int{2, 3}) {
			t.Errorf("%q: bad lines %v, records %+v", damage, bad, records)
		}
	}
}

func TestDumpRefusesWithTheCure(t *testing.T) {
	for text, want := range map[string]string{
		"":                                  "no header",
		"41|ada|gres/gpu=1\n":               "no header",
		"JobID|User\n41|ada\n":              "no AllocTRES",
		"JobID    JobName  AllocTRES\n--\n": "sacct -P",
		strings.Repeat("x", 5<<20):          "longer than 4 MiB",
	} {
		if err := (Dump{}).Read(strings.NewReader(text), nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.30q: got %v, want %q", text, err, want)
		}
	}
}

func TestTRESCountsEachGPUOnce(t *testing.T) {
	for list, want := range map[string]TRES{
		"billing=32,gres/gpu:a100=1,gres/gpu=1": {GPUs: 1, GPUType: "a100"},
		"gres/gpu:a100=1":                       {GPUs: 1, GPUType: "a100"},
		"gres/gpu:a100=1,gres/gpu:v100=2":       {GPUs: 3, GPUType: "a100+v100"},
		"gpu:nvidia_h200_nvl_4g.71gb:2":         {GPUs: 2, GPUType: "nvidia_h200_nvl_4g.71gb"},
		"gres/gpu:4090=2":                       {GPUs: 2, GPUType: "4090"},
		"gres/shard:l40s=2,gres/shard=2":        {Shards: 2, GPUType: "l40s"},
		"gres/gpu=2K,cpu=20K":                   {GPUs: 2048, CPUs: 20480},
		"cpu=6,gres/cpu:z=3,gres/cpu=3":         {CPUs: 6},
		"gres/mem=1,mem=2M,node=1,gres/node=9":  {Memory: 2 << 20, Nodes: 1},
		"gres/gpu_mem=40G,gres/gpu=1,bb/mem=1T": {GPUs: 1},
		"fs/gpu=1,license/shard@db=2,ic/node=3": {},
		"gpu:2,cpu:4":                           {GPUs: 2},
		"gres/mps=50,license/gpu=3":             {MPS: 50},
		"gres/gpu=0,mem=320.5G,energy=1439089":  {Memory: 641 << 29},
		"gres/gpumem=2M,gres/gpuutil=100":       {GPUUtil: new(100.0), GPUMemory: new(float64(2 << 20))},
	} {
		if got, err := ParseTRES(list); err != nil || !cmp.Equal(got, want) {
			t.Errorf("%s: got %+v, %v", list, got, err)
		}
	}
}

func TestSlurmsOwnUtilizationIsAMeanOverGPUs(t *testing.T) {
	const unknown = -1
	for _, test := range []struct {
		gres, elapsed, usage string
		want                 float64
	}{
		{"gpu=4", "10:00", "gres/gpumem=9G,gres/gpuutil=396", 0.99},
		{"gpu=4", "05:00", "gres/gpumem=9G,gres/gpuutil=400", 0.5},
		{"gpu=1", "10:00", "gres/gpumem=9G,gres/gpuutil=0", 0},
		{"gpu=1", "10:00", "gres/gpumem=0,gres/gpuutil=0", unknown},
		{"gpu:a100_1g.10gb=1", "10:00", "gres/gpumem=9G,gres/gpuutil=0", unknown},
		{"shard=1", "10:00", "gres/gpumem=9G,gres/gpuutil=80", unknown}, // that may be a neighbour's work
	} {
		job, step := "7|10:00|gres/"+test.gres+"|\n", fmt.Sprintf("7.0|%s|gres/%s|%s\n", test.elapsed, test.gres, test.usage)
		for _, rows := range []string{job + step, step + job} {
			records, _ := readDump(t, "JobID|Elapsed|AllocTRES|TRESUsageInTot\n"+rows)
			got := float64(unknown)
			if records[0].GPUBusy != nil {
				got = *records[0].GPUBusy
			}
			if math.Abs(got-test.want) > 1e-9 {
				t.Errorf("%q: got %v, want %v", rows, got, test.want)
			}
		}
	}
}

func TestTheStepsThatHaveEndedDoNotSpeakForARunningJob(t *testing.T) {
	records, _ := readDump(t, "JobID|State|Elapsed|AllocTRES|TRESUsageInTot\n7|RUNNING|10:00|gres/gpu=1|\n"+
		"7.0|COMPLETED|00:10|gres/gpu=1|gres/gpumem=1G,gres/gpuutil=5\n7.1|RUNNING|09:50|gres/gpu=1|\n")
	if len(records) != 1 || records[0].GPUBusy != nil || records[0].GPUMemoryPeak != nil {
		t.Errorf("got %+v", records)
	}
}

func TestSlurmsOwnMemoryPeakIsThatOfTheLargestStep(t *testing.T) {
	for _, test := range []struct {
		column, gres string
		steps        []string // each has its tasks and its use
		wantGiB      float64  // 0 is unknown
	}{
		{"TRESUsageInTot", "gpu=2", []string{"1|gres/gpumem=2G", "2|gres/gpumem=12288M", "1|gres/gpumem=0"}, 12},
		{"TRESUsageInTot", "shard=1", []string{"1|gres/gpumem=3G,gres/gpuutil=80"}, 3},
		{"TRESUsageInTot", "gpu=1", []string{"1|gres/gpumem=0,gres/gpuutil=0"}, 0},
		{"TRESUsageInAve", "gpu=4", []string{"4|gres/gpumem=2G"}, 8},
		{"TRESUsageInMax", "gpu=1", []string{"1|gres/gpumem=2G"}, 2},
		{"TRESUsageInMax", "gpu=4", []string{"4|gres/gpumem=2G"}, 0}, // the other tasks' use is not given
	} {
		text := "JobID|AllocTRES|NTasks|" + test.column + "\n7|gres/" + test.gres + "||\n"
		for i, step := range test.steps {
			text += fmt.Sprintf("7.%d||%s\n", i, step)
		}
		records, _ := readDump(t, text)
		if got := records[0].GPUMemoryPeak; (got == nil) != (test.wantGiB == 0) || got != nil && *got != test.wantGiB*(1<<30) {
			t.Errorf("%q: got %v, want %v GiB", text, got, test.wantGiB)
		}
	}
}

func TestPublishedDumps(t *testing.T) {
	for file, want := range map[string][]int{"steps-only.txt": nil, "not-utf8.txt": {8, 1}, "multiline.txt": {1024, 256}} {
		text, err := os.ReadFile(filepath.Join("../../../shared/data/sacct-dumps", file))
		if err != nil {
			t.Skip("the published dumps are not here:", err)
		}
		records, bad := readDump(t, string(text))
		var gpus []int
		for _, record := range records {
			gpus = append(gpus, record.Alloc.GPUs)
		}
		if !slices.Equal(gpus, want) || len(bad) > 0 {
			t.Errorf("%s: GPUs %v, bad lines %v", file, gpus, bad)
		}
	}
}

func scriptedSacct(t *testing.T, script string) ([]Record, error) {
	t.Helper()
	dir := t.TempDir()
	script = "#!/bin/sh\nfor last; do :; done; d=${last#--delimiter=}\n" + script
	if err := os.WriteFile(filepath.Join(dir, "sacct"), []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	var records []Record
	err := Client{BinDir: dir}.Sacct(t.Context(), SacctQuery{}, Dump{}, func(r Record) error { records = append(records, r); return nil })
	return records, err
}

func TestSacctReadsANameThatLooksLikeARowAsAName(t *testing.T) {
	records, err := scriptedSacct(t, `printf '%s\n' "JobID${d}JobName${d}AllocTRES" "7${d}a|gres/gpu=1" "8|b|gres/gpu=9" "${d}gres/gpu=2"`)
	if err != nil || len(records) != 1 || records[0].Alloc.GPUs != 2 {
		t.Errorf("got %+v, %v", records, err)
	}
}

func TestSacctTellsNoAccountingFromFailure(t *testing.T) {
	if _, err := scriptedSacct(t, "echo Slurm accounting storage is disabled >&2; exit 1"); !errors.Is(err, ErrNoAccounting) {
		t.Errorf("with no slurmdbd: %v", err)
	}
	if _, err := scriptedSacct(t, "echo Connection refused >&2; exit 1"); errors.Is(err, ErrNoAccounting) || !strings.Contains(fmt.Sprint(err), "refused") {
		t.Errorf("with slurmdbd down: %v", err)
	}
}

func FuzzDump(f *testing.F) {
	f.Add(cleanDump)
	f.Add(jsonDump(oldJSONJobs))
	f.Add(jsonDump(newJSONJobs))
	f.Add(strings.ReplaceAll(cleanDump, "|", ","))
	f.Add("\"JobIDRaw\";AllocGRES;Comment;TRESUsageInAve;End;Elapsed\n1;gpu:a:2;\"x\ny\";gres/gpuutil=5;1772323239;1-0:0:1\n")
	f.Fuzz(func(t *testing.T, text string) {
		_ = Dump{}.Read(strings.NewReader(text), func(r Record) error {
			if _, err := ParseJobRef(r.DisplayID); err != nil || min(r.Alloc.GPUs, r.Alloc.Shards, r.Alloc.CPUs) < 0 ||
				r.ElapsedSeconds != nil && !(*r.ElapsedSeconds >= 0) || r.GPUBusy != nil && !(*r.GPUBusy >= 0 && *r.GPUBusy <= 1) {
				t.Errorf("a record makes no sense: %+v", r)
			}
			return nil
		})
	})
}

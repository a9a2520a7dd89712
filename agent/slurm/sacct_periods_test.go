package slurm

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// windowedSacct refuses over 10 days, and leaves out the jobs and steps that lie outside the period, as slurmdbd does.
const windowedSacct = `#!/bin/sh
from=0 to=9999999999
for argument; do
	case $argument in
	--starttime=*) from=$(date -d "${argument#*=}" +%s) ;;
	--endtime=*) to=$(date -d "${argument#*=}" +%s) ;;
	--jobs=*) named=1 ;;
	--delimiter=*) delimiter=${argument#*=} ;;
	esac
done
[ -n "$named" ] || [ $((to - from)) -le 864000 ] || { echo 'sacct: error: Too wide of a date range in query' >&2; exit 1; }
awk -F'|' -v OFS="$delimiter" -v from="$from" -v to="$to" 'NR == 1 || $3 <= to && $4 >= from { $1 = $1; print }' "$0.rows"
`

func TestAJobThatSpansWindowsIsReadOnceWithAllItsSteps(t *testing.T) {
	day := func(n int) time.Time { return time.Date(2026, 1, 10+n, 0, 0, 0, 0, time.UTC) }
	rows := "JobID|Submit|Start|End|AllocTRES|TRESUsageInTot\n"
	row := func(id string, from, to, gibs int) {
		usage := ""
		if gibs > 0 {
			usage = fmt.Sprintf("gres/gpumem=%dG", gibs)
		}
		rows += fmt.Sprintf("%s|%d|%[2]d|%d|gres/gpu=1|%s\n", id, day(from).Unix(), day(to).Unix(), usage)
	}
	row("1", -5, 2, 0) // Its largest step ended before the period.
	row("1.0", -5, -4, 10)
	row("1.1", -4, 2, 1)
	row("2", 3, 4, 0)
	row("2.0", 3, 4, 20)
	row("3", 1, 29, 0) // Its largest step is in the last window.
	row("3.0", 1, 2, 1)
	row("3.1", 28, 29, 30)
	row("3", 40, 41, 0) // a later run, outside the period
	dir := t.TempDir()
	for name, text := range map[string]string{"sacct": windowedSacct, "sacct.rows": rows} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	var got []string
	err := Client{BinDir: dir}.Sacct(t.Context(), SacctQuery{Since: day(0), Until: day(30), Steps: true}, Dump{}, func(r Record) error {
		got = append(got, fmt.Sprint(r.JobID, ":", *r.GPUMemoryPeak/(1<<30)))
		return nil
	})
	if want := "2:20 1:10 3:30"; err != nil || strings.Join(got, " ") != want {
		t.Errorf("got %v, %v; want %s", got, err, want)
	}
}

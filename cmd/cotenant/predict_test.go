package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"cotenant/agent/pack/refine/refinetest"
	"cotenant/agent/pack/speed"
	"cotenant/cmd/fleet/fleettest"
)

func savedAs(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func decodeOutput[T any](t *testing.T, args ...string) (value T) {
	t.Helper()
	out, _, err := invoke(t, append(args, "--json")...)
	if err == nil {
		err = json.Unmarshal([]byte(out), &value)
	}
	if err != nil {
		t.Fatalf("%v: %v\n%s", args, err, out)
	}
	return value
}

func TestPredictSpeed(t *testing.T) {
	path := savedAs(t, "m.csv", "\ufeffNote;Thread_Pct;MIX;gpu_busy_pct;memory_bandwidth_pct\r\na,b;100;x;50,5;10\r\n;100;alone;90;\r\n;;x;;\r\n")
	out, _, err := invoke(t, "predict", "speed", path)
	if want := "Note,Thread_Pct,MIX,gpu_busy_pct,memory_bandwidth_pct,speed\n\"a,b\",100,x,50.5,10,0."; err != nil || !strings.HasPrefix(out, want) || !strings.Contains(out, "alone,90,,1\n") {
		t.Errorf("got %q, %v", out, err)
	}
	rows := decodeOutput[[]map[string]any](t, "predict", "speed", path)
	if rows[0]["speed"].(float64) > 0.7 || rows[2]["gpu_busy_pct"] != nil || rows[0]["note"] != "a,b" {
		t.Errorf("beside an unknown job: got %v", rows)
	}
}

func TestASitesMeasurementsRefineTheModel(t *testing.T) {
	path := savedAs(t, "m.csv", "mix,gpu_busy_pct,thread_pct,speed\n1,80,100,0.4\n1,80,100,0.4\n")
	model, _, err := invoke(t, "predict", "fit", path)
	if err != nil {
		t.Fatal(err)
	}
	before := decodeOutput[[]map[string]any](t, "predict", "speed", path)[0]["speed"].(float64)
	after := decodeOutput[[]map[string]any](t, "predict", "speed", path, "--model", savedAs(t, "m.json", model))[0]["speed"].(float64)
	if after >= before || after < 0.4 {
		t.Errorf("from %v to %v", before, after)
	}
}

func TestASitesRecordsRefineTheModel(t *testing.T) {
	dump := fleettest.Header + "\n"
	for _, run := range refinetest.Runs(refinetest.Harsh(), fleettest.Epoch, 30) {
		dump += fleettest.Row(run) + "\n"
	}
	out, said, err := invoke(t, "predict", "fit", "--from", savedAs(t, "jobs.txt", dump))
	if model, bad := speed.Parse([]byte(out)); err != nil || bad != nil || model.Contention <= speed.Fitted().Contention || !strings.Contains(said, "refined from 60 runs") {
		t.Errorf("got %s%s%v", out, said, err)
	}
}

func TestPredictDemandUsesOnlyEarlierRowsOfTheSeries(t *testing.T) {
	path := savedAs(t, "d.csv", "series,t_s,value\na,2,900\nb,0,7\na,0,5\na,1,5\nb,1,\nb,2,7\nc,0,\n")
	out, _, err := invoke(t, "predict", "demand", path)
	if want := "series,t_s,value,forecast\na,2,900,5\nb,0,7,\na,0,5,\na,1,5,5\nb,1,,7\nb,2,7,7\nc,0,,\n"; out != want || err != nil {
		t.Errorf("got %q, %v", out, err)
	}
	for _, command := range [][]string{{"mig-advice"}, {"predict", "mig"}} {
		advice := decodeOutput[[]migAdvice](t, append(command, path, "--gpus", "10")...)
		if *advice[0].Keep != 10 || *advice[1].Keep != 7 || advice[2].Keep != nil {
			t.Errorf("%v: got %+v", command, advice)
		}
	}
	if _, _, err := invoke(t, "mig-advice", path, "--period", "7d"); err == nil || !strings.Contains(err.Error(), "--period applies") {
		t.Errorf("a CSV with --period: got %v", err)
	}
}

package slurm

import (
	"os"
	"path/filepath"
	"testing"
)

func TestAnOfferIsMarkedAndKeepsTheRest(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"extra":    `{"cotenant":{"v":1,"gpus":[]},"rack":"b 7"}`,
		"sinfo":    "#!/bin/sh\nfor last; do :; done\ncat " + dir + "/extra; echo \"${last##*:}\"",
		"scontrol": "#!/bin/sh\nprintf %s \"${3#Extra=}\" > " + dir + "/extra",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	for _, step := range []struct {
		down bool
		want string
	}{{true, `{"cotenant":{"v":1,"gpus":[],"agent_down":true},"rack":"b 7"}`}, {false, `{"cotenant":{"v":1,"gpus":[]},"rack":"b 7"}`}} {
		err := Client{BinDir: dir}.MarkAgentDown(t.Context(), "n1", step.down)
		if got, _ := os.ReadFile(filepath.Join(dir, "extra")); err != nil || string(got) != step.want {
			t.Errorf("got %s, %v; want %s", got, err, step.want)
		}
	}
}

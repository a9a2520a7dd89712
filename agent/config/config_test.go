package config

import (
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"cotenant/agent/config/site"
	"cotenant/agent/share"
)

const shipped = "../../etc/cotenant.yaml"

func TestTheShippedFileListsEveryDefault(t *testing.T) {
	loaded, err := Load(shipped)
	if diff := cmp.Diff(Defaults(), loaded, cmpopts.EquateEmpty()); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
	text, _ := os.ReadFile(shipped)
	var visit func(reflect.Type)
	visit = func(section reflect.Type) {
		for field := range section.Fields() {
			key := field.Tag.Get("mapstructure")
			if key != ",squash" && key != "-" && !regexp.MustCompile(`(?m)^[# ]*`+key+`:`).Match(text) {
				t.Errorf("%s is not in the file", key)
			}
			if field.Type.Kind() == reflect.Struct {
				visit(field.Type)
			}
		}
	}
	visit(reflect.TypeFor[Config]())
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	for name, text := range map[string]string{
		"clean":        "mode: mps\nobserve_only: true\non_agent_down: run\nagent_wait: 90s\nmemory:\n  context_reserve: 1G\n",
		"Windows":      "\uFEFFmode: mps\r\nobserve_only: true\r\non_agent_down: run\r\nagent_wait: 90s\r\nmemory:\r\n  context_reserve: 1G\r\n",
		"other habits": "---\nMode: MPS\nObserve_Only: Yes\non_agent_down: 'Run'\nagent_wait: 90 # s\nmemory.context_reserve: 1024 MiB\nmig:\ngpus:",
	} {
		path := filepath.Join(t.TempDir(), "cotenant.yaml")
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
		want := Defaults()
		want.Mode, want.ObserveOnly, want.OnAgentDown, want.AgentWait = share.MPS, true, site.Run, 90*time.Second
		want.Memory.ContextReserve, want.Memory.ContextReserveGiven = Size(share.GiB), true
		got, err := Load(path)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
		if forHooks := site.Load(path); forHooks != want.Settings {
			t.Errorf("%s: the hooks read %+v", name, forHooks)
		}
	}
}

func TestAnErrorNamesItsKey(t *testing.T) {
	for text, want := range map[string]string{
		"mdoe: mps":                          `"mdoe"`,
		"mdoe:":                              `"mdoe"`,
		"mps: {multiuser: true}":             `"mps.multiuser"`,
		"gpus: [{match: a, colour: red}]":    "gpus[0].colour",
		"gpus: [{mode: mps}]":                "gpus[0].match",
		"mode: turbo":                        "mode",
		"on_agent_down: panic":               "on_agent_down",
		"agent_wait: 1h":                     "agent_wait",
		"observe_only: maybe":                "observe_only",
		"memory: {context_reserve: 512}":     "memory.context_reserve",
		"memory: {max_growths: many}":        "memory.max_growths",
		"idle: {command: mail}":              "idle.command",
		"idle: {dry_run: soon}":              "idle.dry_run",
		"idle: {exempt: [ann]}":              `"idle.exempt"`,
		"run_dir: run":                       "run_dir",
		"memory:\n\twatchdog: warn":          "line 2",
		"mode: mps\nmode: mig":               "mode",
		"mode: mps\nMODE: mig":               "mode",
		"mode: mps\n---\nobserve_only: true": "---",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func TestSettingsPerGPU(t *testing.T) {
	config, err := Parse([]byte("mode: timeslice\ngpus:\n- {match: A100, mode: mps, context_reserve: 1G}\n- {match: nvidia1, mode: auto, observe_only: on}"))
	if err != nil {
		t.Fatal(err)
	}
	if c := config.ForGPU("GPU-0", "/dev/nvidia0", "a100"); c.Mode != share.MPS || c.ObserveOnly {
		t.Errorf("by type: %+v", c)
	}
	if c := config.ForGPU("GPU-1", "/dev/nvidia1", "a100"); c.Mode != share.Auto || !c.ObserveOnly || c.Memory.ContextReserve != Size(share.GiB) {
		t.Errorf("by type and file: %+v", c)
	}
	if c := config.ForGPU("GPU-2", "/dev/nvidia11", "v100"); c.Mode != share.Timeslice {
		t.Errorf("unmatched: %+v", c)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("mode: mps\ngpus: [{match: a}]\nmemory.watchdog: warn")
	f.Fuzz(func(t *testing.T, text string) {
		if config, err := Parse([]byte(text)); err == nil && config.SampleInterval <= 0 {
			t.Errorf("accepted %+v", config)
		}
	})
}

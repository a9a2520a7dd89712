package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestCheckWarnsOfAnIdleCommandThatCannotRun(t *testing.T) {
	settings := filepath.Join(t.TempDir(), "cotenant.yaml")
	for command, warns := range map[string]bool{`""`: false, "/bin/sh": false, "/no/such/mailer": true, settings: true} {
		if err := os.WriteFile(settings, []byte("idle: {command: "+command+"}"), 0o600); err != nil {
			t.Fatal(err)
		}
		var said strings.Builder
		root := rootCommand()
		root.SetOut(&said)
		root.SetErr(&said)
		root.SetArgs([]string{"--check", "--config", settings})
		if err := root.Execute(); err != nil || strings.Contains(said.String(), "idle.command") != warns {
			t.Errorf("%s: %v, %q", command, err, &said)
		}
	}
}

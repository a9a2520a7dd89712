package main

import (
	"strings"
	"testing"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

func TestEnvGivesALoginWhatATaskGets(t *testing.T) {
	t.Setenv("LD_PRELOAD", "own.so")
	t.Setenv("KEPT", "the user's")
	var out strings.Builder
	printExports(&out, share.Grant{
		Device: "GPU-1", Preload: "ours.so", Env: map[string]string{"LIMIT": "5"}, Defaults: map[string]string{"KEPT": "ours", "MOUNT": "/run"},
	})
	if want := "export CUDA_VISIBLE_DEVICES='GPU-1'\nexport LD_PRELOAD='own.so:ours.so'\nexport LIMIT='5'\nexport MOUNT='/run'\n"; out.String() != want {
		t.Errorf("got\n%s", &out)
	}
}

func TestEnvIsSilentOnAHostWithNoAgent(t *testing.T) {
	fleettest.NewHost(t)
	if out := printed(t, "env"); out != "" {
		t.Errorf("got %q", out)
	}
}

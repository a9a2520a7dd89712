package main

import (
	"testing"

	"cotenant/cmd/fleet/fleettest"
)

func TestEnvIsSilentOnAHostWithNoAgent(t *testing.T) {
	fleettest.NewHost(t)
	if out := printed(t, "env"); out != "" {
		t.Errorf("got %q", out)
	}
}

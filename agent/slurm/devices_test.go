package slurm

import (
	"os"
	"path/filepath"
	"testing"
)

func TestSlurmdIsNotToldThatSystemdStartedIt(t *testing.T) {
	dir := t.TempDir()
	script := "#!/bin/sh\necho Gres Name=gpu Type=${INVOCATION_ID-unset} Count=1 Index=0 File=/dev/nvidia0\n"
	if err := os.WriteFile(filepath.Join(dir, "slurmd"), []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("INVOCATION_ID", "ours")
	devices, err := Client{BinDir: dir}.Devices(t.Context(), "node")
	if err != nil || len(devices) != 1 || devices[0].Type != "unset" {
		t.Errorf("got %+v, %v", devices, err)
	}
}

package slurm

import (
	"os"
	"path/filepath"
	"testing"
)

func TestCountGPUNodesCountsEachOnce(t *testing.T) {
	const sinfo = "#!/bin/sh\nprintf '%s\\n' 'a gpu:a100:2(S:0-1),shard:a100:16(S:0-1)' 'a gpu:a100:2(S:0-1),shard:a100:16(S:0-1)' 'b (null)' 'c nic:1,gpu:4'"
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "sinfo"), []byte(sinfo), 0o755); err != nil {
		t.Fatal(err)
	}
	if count, err := (Client{BinDir: dir}).CountGPUNodes(t.Context()); count != 2 || err != nil {
		t.Errorf("got %d, %v", count, err)
	}
}

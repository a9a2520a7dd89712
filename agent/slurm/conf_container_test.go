package slurm

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestPrivateShm(t *testing.T) {
	const tmpfs, linux = "JobContainerType=job_container/tmpfs", "NamespaceType=namespace/linux"
	for _, c := range []struct {
		plugin, text   string
		private, fails bool
	}{
		{"JobContainerType=job_container/none", "BasePath=/s", false, false},
		{tmpfs, "AutoBasePath=true\nBasePath=/s", true, false},
		{"namespacetype=Namespace/TmpFS", "\ufeffbasepath=/s\r\ndirs=\"/tmp, /dev/shm/\"\r\n", true, false},
		{tmpfs, "BasePath=/s Dirs=/tmp,/var/tmp", false, false},
		{tmpfs, "BasePath=/s\nNodeName=g[1-2] BasePath=none", false, false},
		{tmpfs, "BasePath=/s\nNodeName=g[1-2] Dirs=/tmp", false, false},
		{tmpfs, "BasePath=/s\nNodeName=c1 Dirs=/tmp", true, false},
		{tmpfs, "NodeName=c1 BasePath=/s", false, false},
		{tmpfs, "NodeName=g1 BasePath=/s", true, false},
		{tmpfs, "NodeName=g[1 BasePath=/s", true, true},
		{linux, "defaults: {base_path: /s}", true, false},
		{linux, "\ufeffdefaults:\r\n  base_path: /s\r\n  dirs: /tmp\r\n", false, false},
		{linux, "defaults: {base_path: /s}\nnode_confs: [{nodes: ['g[1-2]'], options: {dir_confs: [{path: /tmp}]}}]", false, false},
		{linux, "defaults: {base_path: /s, dirs: /tmp}\nnode_confs: [{nodes: [g1], options: {dir_confs: [{path: /dev/shm}]}}]", true, false},
		{linux, "defaults: [", true, true},
	} {
		dir := t.TempDir()
		write := func(name, text string) error { return os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644) }
		if err := errors.Join(write("slurm.conf", c.plugin), write("job_container.conf", c.text), write("namespace.yaml", c.text)); err != nil {
			t.Fatal(err)
		}
		t.Setenv("SLURM_CONF", filepath.Join(dir, "slurm.conf"))
		if file, err := (Client{}).PrivateShm(t.Context(), "g1"); (file != "") != c.private || (err != nil) != c.fails {
			t.Errorf("%s with %q: got %q, %v", c.plugin, c.text, file, err)
		}
	}
}

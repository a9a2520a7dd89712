package fleettest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"cotenant/agent/api"
	"cotenant/agent/config/site"
	"cotenant/agent/share"
	"cotenant/db/packed"
)

// Host is a folder with scripted agents and Slurm commands, which COTENANT_CONFIG points to.
// It starts with no agent and no slurmdbd.
type Host struct {
	site.Settings
	t testing.TB
}

// NewHost lasts as long as the test.
func NewHost(t testing.TB) *Host {
	dir, err := os.MkdirTemp("", "host") // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	h := &Host{t: t, Settings: site.Settings{RunDir: filepath.Join(dir, "run-%n"), SlurmBinDir: dir}}
	h.Write("cotenant.yaml", fmt.Sprintf("run_dir: %q\nslurm_bin_dir: %q\n", h.RunDir, dir))
	h.Write("sacct", "#!/bin/sh\necho Slurm accounting storage is disabled >&2; exit 1")
	t.Setenv("COTENANT_CONFIG", filepath.Join(dir, "cotenant.yaml"))
	return h
}

// Write puts a file or a command in the folder, and returns its path.
func (h *Host) Write(name, text string) string {
	path := filepath.Join(h.SlurmBinDir, name)
	if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
		h.t.Fatal(err)
	}
	return path
}

// Sacct makes sacct print these rows, whatever it is asked.
func (h *Host) Sacct(rows ...string) {
	path := h.Write("rows", Header+"\n"+strings.Join(rows, "\n")+"\n")
	h.Write("sacct", "#!/bin/sh\nfor last; do :; done\nsed \"s/|/${last#--delimiter=}/g\" "+path)
}

// Serve answers on a node's socket.
func (h *Host) Serve(node string, handle api.Handler) {
	dir := site.ForNode(h.RunDir, node)
	if err := os.Mkdir(dir, 0o755); err != nil {
		h.t.Fatal(err)
	}
	listener, err := api.Listen(api.Socket(dir))
	if err != nil {
		h.t.Fatal(err)
	}
	go api.Serve(h.t.Context(), listener, handle)
}

// Agent serves a status, and whatever runs returns: one to a page, so that tests turn pages. It packs
// every second page, as an older agent packs none.
func (h *Host) Agent(status share.Status, runs func() []share.Run) {
	h.Serve(status.Node, func(_ context.Context, _ api.Caller, request api.Request) (api.Reply, error) {
		if request.Op == api.Status {
			return api.Reply{Status: &status}, nil
		}
		page := share.Page{Runs: runs()[request.Query.After:]}
		if len(page.Runs) > 1 {
			page = share.Page{Runs: page.Runs[:1], Next: request.Query.After + 1}
		}
		var err error
		if request.Query.Brief && request.Query.Packed && request.Query.After%2 == 1 {
			page.Packed, err = packed.For[share.Run]().Marshal(&page.Runs[0])
			page.Runs, page.PackedBytes = nil, len(page.Packed)
		}
		return api.Reply{Runs: &page}, err
	})
}

// Node serves an agent that has these runs.
func (h *Host) Node(name string, runs ...share.Run) {
	h.Agent(share.Status{Node: name}, func() []share.Run { return runs })
}

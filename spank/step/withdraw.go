package main

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"cotenant/agent/api"
	"cotenant/agent/config/site"
	"cotenant/agent/slurm"
)

// isGone tells an agent that is not running from one that is slow, which would not publish again when it recovers.
func isGone(err error) bool { return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) }

// withdrawOffer keeps `cotenant avail` from sending more jobs to a node whose agent is down. The agent's next start undoes it.
func (s step) withdrawOffer(settings site.Settings) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	client, node := slurm.Client{BinDir: settings.SlurmBinDir}, s.node
	if node == "" {
		node, _ = client.NodeName(ctx)
	}
	if client.MarkAgentDown(ctx, node, true) != nil {
		return
	}
	// An agent that has started meanwhile may have published before the mark was made.
	if _, err := api.Call(ctx, api.Socket(s.runDir), api.Request{Op: api.Status}); !isGone(err) {
		_ = client.MarkAgentDown(ctx, node, false) // If this fails, the agent's next offer does it.
	}
}

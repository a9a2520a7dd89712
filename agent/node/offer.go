package node

import (
	"context"
	"errors"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// offerPause bounds how often a busy node calls slurmctld about its offer.
	offerPause   = 5 * time.Second
	offerRefresh = 30 * time.Minute
)

// offerLoop keeps the node's offer up to date in Slurm.
func (n *Node) offerLoop(ctx context.Context) {
	for ok := true; ok; ok = pause(ctx, offerPause) && n.offerStale.wait(ctx, offerRefresh) {
		if !n.settings().Publish {
			continue
		}
		err := n.Slurm.Publish(ctx, n.Name, n.offer())
		if err != nil && ctx.Err() == nil {
			n.Log.WithError(err).Warn("the node's GPUs are not published, so `cotenant filter-table` and other nodes cannot see them")
		}
		if err != nil && !errors.Is(err, slurm.ErrExtraTaken) {
			n.offerStale.raise()
		}
	}
}

func (n *Node) offer() share.Offer {
	n.mu.Lock()
	defer n.mu.Unlock()
	offer := share.Offer{Version: 1}
	for _, c := range n.cards {
		cfg := n.settingsFor(c)
		gpu := share.GPUOffer{Type: c.gres.Type, Mode: cfg.Mode, Shards: c.gres.Counts["shard"], MPS: c.gres.Counts["mps"], Memory: n.memoryOf(c)}
		gpu.Watts = c.LimitWatts
		if cfg.ObserveOnly {
			gpu.Mode = share.Observed
		}
		if c.mig != nil {
			served := 0
			for i, shards := range c.shardCounts(c.mig.sizes) {
				if shards > served { // or no job can get this size
					gpu.MIGSizes = append(gpu.MIGSizes, share.MIGSize{Shards: shards, Bytes: n.usable(c, c.mig.sizes[i].MemoryBytes)})
					served = shards
				}
			}
			gpu.MIGFits = c.shardCounts(c.mig.fits)
		}
		n.describeLoad(c, &gpu)
		offer.GPUs = append(offer.GPUs, gpu)
	}
	return offer
}

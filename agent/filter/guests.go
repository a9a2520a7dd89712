package filter

import (
	"fmt"
	"strings"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// writeGuests names the GRES that counts guests, and the least room that any node has for one.
func writeGuests(text *strings.Builder, nodes []slurm.Node) {
	var gres string
	var room share.HostRoom
	for _, node := range nodes {
		if node.Offer == nil || node.Offer.GuestRoom.Cores == 0 {
			continue
		}
		own := node.Offer.GuestRoom
		if gres == "" {
			gres, room = node.GuestGRES(), own
		}
		room = share.HostRoom{Cores: min(room.Cores, own.Cores), MiB: min(room.MiB, own.MiB)}
	}
	if gres != "" {
		fmt.Fprintf(text, "\tguests = %s,\n", row(field("gres", gres), field("cores", room.Cores), field("mib", room.MiB)))
	}
}

// lessGuests is a node without the cores and host memory that are set aside for its guests, so that shares leave those free.
func (r Rules) lessGuests(node slurm.Node) slurm.Node {
	for _, gpu := range gpusOf(node) {
		if gpu.Guest != nil && r.Policies.HasGuests() {
			room := node.Offer.GuestRoom
			node.CPUs = max(node.CPUs-room.Cores*max(node.Threads, 1), max(node.Threads, 1))
			node.MemoryMiB = max(node.MemoryMiB-room.MiB, node.MemoryMiB/8) // Shares must run even where the room is set too large.
		}
	}
	return node
}

// choice is empty unless a policy sets the key.
func choice(name string, value *bool) string {
	if value == nil {
		return ""
	}
	return field(name, map[bool]string{false: "no", true: "yes"}[*value])
}

package filter

import (
	"testing"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// guestTable has nodes of 32 cores, 64 threads, 256,000 MiB and two GPUs, each with room for a guest of 2 cores and 8,000 MiB.
func guestTable(t *testing.T, policies string) string {
	var nodes []slurm.Node
	for _, partition := range []string{"p", "class", "lean"} {
		offered := gpu("a100", 80, 8)
		offered.Guest = &share.GuestOffer{}
		n := node(partition, offered, offered)
		n.GRES, n.Offer.GuestRoom = "gpu:a100:2,shard:a100:16,guest:idle:2", share.HostRoom{Cores: 2, MiB: 8000}
		nodes = append(nodes, n)
	}
	nodes = append(nodes, node("half", gpu("a100", 80, 8)))
	return Rules{Policies: policiesOf(t, policies)}.Build(nodes, map[string]string{"SelectTypeParameters": "CR_CORE_MEMORY"}, slurm.Version{24, 11}).Text
}

func TestGuests(t *testing.T) {
	const guest, mark = `env={guest="10G"}, `, " [cotenant-options: guest=10240m]"
	table := guestTable(t, "- {partition: [p, class, half], guests: true}\n- {qos: paid, guests: false}\n- {partition: class, guests_opt_out: yes}")
	wantOutcomes(t, table, map[string]string{
		guest:                            "gres/guest:1 4 8000 1 1" + mark,
		`env={guest="10 GiB"}`:           "gres/guest:1 4 8000 1 1" + mark,
		guest + `threads_per_core=1`:     "gres/guest:1 2 8000 1 1" + mark,
		guest + `min_mem_per_node=500`:   "gres/guest:1 4 500 1 1" + mark,
		guest + `cpus_per_task=1`:        "gres/guest:1 1 8000 1 1" + mark,
		guest + `tres_per_node="gres/x"`: "gres/x,gres/guest:1 4 8000 1 1" + mark,
		guest + `script=""`:              "gres/guest:1 4 8000 1" + mark + " | this guest ends when",

		guest + `partition="lean"`:             "refused | takes no guests",
		guest + `partition="p,lean"`:           "refused | takes no guests",
		guest + `qos="paid"`:                   "refused | takes no guests",
		guest + `partition="half"`:             "refused | is offered to guests",
		guest + `cpus_per_task=5`:              "refused | may have 4 CPUs",
		guest + `min_mem_per_node=0`:           "refused | 8000M of host memory",
		guest + `min_mem_per_cpu=9000`:         "refused | 8000M of host memory",
		guest + `tres_per_node="gres/gpu:1"`:   "refused | holds no GPU",
		guest + `tres_per_node="gres/shard:1"`: "refused | holds no GPU",
		guest + `tres_per_node="gres/guest:2"`: "refused | holds no GPU",
		guest + `min_nodes=2`:                  "refused | one node",
		guest + `het_job_offset=1`:             "refused | heterogeneous",
		guest + `requeue=0`:                    "refused | --no-requeue",
		guest + `shared=2`:                     "refused | any form of --exclusive",
		guest + `shared=3`:                     "refused | any form of --exclusive",
		guest + `shared=1`:                     "gres/guest:1 4 8000 1 1" + mark,
		guest + `min_mem_per_cpu=4001`:         "refused | 8000M of host memory",
		guest + `shared=0`:                     "refused | --exclusive",
		`env={guest="10G", share="25%"}`:       "refused | --gpu-share is not for a guest",
		`env={guest="25%"}`:                    "refused | as in 10G",
		`env={guest="10"}`:                     "refused | as in 10G",
		`env={guest="-1G"}`:                    "refused | as in 10G",
		`env={guest="81G"}`:                    "refused | the most is",
		`tres_per_node="gres/guest:1"`:         "refused | --gpu-guest=10G in place",
		`tres_per_job="gres/guest:idle:1"`:     "refused | --gpu-guest=10G in place",

		`tres_per_node="gres/gpu:1", change={tres_per_node="gres/guest:1"}`: "refused | no other job can become one",
		`tres_per_node="gres/guest:1", change={cpus_per_task=32}`:           "refused | cannot be changed",
		`tres_per_node="gres/guest:1", change={shared=0}`:                   "refused | cannot be changed",
		`tres_per_node="gres/guest:1", change={shared=2}`:                   "refused | cannot be changed",
		`tres_per_node="gres/guest:1", change={requeue=0}`:                  "refused | cannot be changed",
		`tres_per_node="gres/guest:1", change={comment="mine"}`:             "",

		`tres_per_node="gres/gpu:2", env={alone="yes"}`:                    "refused | --gpu-alone is not allowed",
		`tres_per_node="gres/gpu:2", env={alone="yes"}, partition="class"`: "gres/gpu:2",
		`tres_per_node="gres/gpu:2", env={alone="yes"}, partition="lean"`:  "gres/gpu:2",
		// Shares leave the guests' room free.
		`env={share="100%", alone="yes"}, partition="class"`: "gres/shard:8 28 120000",
	})
	wantOutcomes(t, siteTable(Rules{}), map[string]string{guest: "refused | this cluster takes no guests"})
}

func TestSharesLeaveGuestsTheirRoomOnANodeWithLittleMemory(t *testing.T) {
	offered := gpu("a100", 80, 8)
	offered.Guest = &share.GuestOffer{}
	n := node("p", offered)
	n.MemoryMiB, n.Offer.GuestRoom = 12000, share.HostRoom{Cores: 1, MiB: 8000}
	if left := (Rules{Policies: policiesOf(t, "- {partition: p, guests: true}")}).lessGuests(n).MemoryMiB; left != 4000 {
		t.Errorf("shares may take %d MiB", left)
	}
}

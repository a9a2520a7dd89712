package overview

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// Avail says where there is room.
type Avail struct {
	Time       time.Time       `json:"time"`
	Partitions []PartitionRoom `json:"partitions"`
	Notes      []string        `json:"notes"`
}

// Room is what would start now on some GPUs. Its memory, CPUs and option are those of its largest share.
type Room struct {
	GPUs         int        `json:"gpus"`
	FreeGPUs     int        `json:"free_gpus"`
	ClosedGPUs   int        `json:"closed_gpus"` // on nodes that are down, reserved or otherwise closed to the asker
	LargestShare float64    `json:"largest_share"`
	GPUMemory    *uint64    `json:"gpu_memory_bytes"`
	CPUs         *int       `json:"cpus"`
	HostMemory   *uint64    `json:"host_memory_bytes"`
	Option       fleet.Text `json:"option"`
	LimitedBy    fleet.Text `json:"limited_by"` // the limit but for which a larger share would start
}

// PartitionRoom has the sums over its types of GPU, and the largest of their shares.
type PartitionRoom struct {
	Name string `json:"name"`
	Room
	WaitingJobs *int       `json:"waiting_jobs"` // for a GPU or a share; null where PrivateData hides some
	Types       []TypeRoom `json:"gpu_types"`
}

// TypeRoom is the room on one type of GPU.
type TypeRoom struct {
	Type fleet.Text `json:"type"`
	Room
	WholeOption fleet.Text `json:"whole_gpu_option"` // null unless a whole GPU would start
	// Larger are the larger shares that would start with fewer CPUs, less host memory or a shorter time.
	Larger []Choice   `json:"larger_shares"`
	Guests *GuestRoom `json:"guests"` // null where the asker cannot be one

	isShared bool
}

// Avail works out the room in the named partitions, or in all that have GPUs.
func (o *Overview) Avail(asker Asker, names []string) (Avail, error) {
	for _, name := range names {
		if !slices.ContainsFunc(o.Partitions, func(p slurm.Partition) bool { return p.Name == name }) {
			return Avail{}, fmt.Errorf("there is no partition %.40q that you may use: `sinfo -s` lists them", name)
		}
	}
	avail, nodes := Avail{Time: o.Now, Partitions: []PartitionRoom{}, Notes: []string{}}, o.gpuNodes(0)
	for _, p := range o.Partitions {
		if len(names) > 0 && !slices.Contains(names, p.Name) {
			continue
		}
		waiting := o.waitingIn(p.Name)
		mayPass := waiting == 0 || o.setting("SchedulerType", "backfill")
		groups := o.groupsIn(p, nodes, asker, func(*node) bool { return mayPass })
		if len(groups) == 0 {
			continue
		}
		room := PartitionRoom{Name: p.Name}
		for _, g := range groups {
			room.add(g.room())
		}
		if o.SeesAllJobs {
			room.WaitingJobs = &waiting
		}
		avail.Partitions = append(avail.Partitions, room)
		avail.noteOn(p, asker, room)
	}
	avail.noteOnNodes(o, nodes)
	return avail, nil
}

func (o *Overview) waitingIn(partition string) (count int) {
	for i := range o.Jobs {
		if job := &o.Jobs[i]; job.WaitsForRoom() && job.HoldsGPU() && slices.Contains(strings.Split(job.Partitions, ","), partition) {
			count += job.Tasks()
		}
	}
	return count
}

func (g *group) room() TypeRoom {
	best, limit := g.largest(1, asItComes)
	room := TypeRoom{Type: fleet.Text(g.gpuType), Larger: g.largerThan(best.Share, 1), Guests: g.guestRoom(), isShared: len(g.kinds) > 0, Room: Room{
		GPUs: len(g.spots), FreeGPUs: g.freeGPUs(), ClosedGPUs: g.closed,
		LargestShare: best.Share, GPUMemory: best.GPUMemory, CPUs: best.CPUs,
		HostMemory: best.HostMemory, Option: best.Option, LimitedBy: fleet.Text(limit),
	}}
	if room.FreeGPUs == 0 {
		return room
	}
	whole := needs{gres: "gpu", gpuType: g.gpuType, count: 1}
	whole.cpus, whole.mib = g.host.forWholeGPU(shapeOf(g.spots[0].node, g.spots[0].gpu))
	if q := g.exceeded(whole); q == nil {
		room.WholeOption = fleet.Text(g.option("gpu", 1))
	} else if limit == "" {
		room.LimitedBy = fleet.Text(describeQuota(*q))
	}
	return room
}

func (p *PartitionRoom) add(room TypeRoom) {
	gpus, free, closed := p.GPUs+room.GPUs, p.FreeGPUs+room.FreeGPUs, p.ClosedGPUs+room.ClosedGPUs
	if len(p.Types) == 0 || room.LargestShare > p.LargestShare {
		p.Room = room.Room
	}
	p.GPUs, p.FreeGPUs, p.ClosedGPUs, p.Types = gpus, free, closed, append(p.Types, room)
}

func (a *Avail) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(a.Notes, note) {
		a.Notes = append(a.Notes, note)
	}
}

func (a *Avail) noteOn(p slurm.Partition, asker Asker, room PartitionRoom) {
	switch shut := asker.whyShut(p); {
	case shut != "":
		a.note("Partition %s %s.", p.Name, shut)
	case p.WholeNodes:
		a.note("Partition %s gives a job whole nodes, so only the GPUs of idle nodes are free.", p.Name)
	case p.OneUser:
		a.note("Partition %s gives a node to one user at a time, so those with others' jobs are left out.", p.Name)
	case room.WaitingJobs != nil && *room.WaitingJobs > 0 && room.LargestShare > 0:
		a.note("Where jobs wait, a new one starts ahead of them only at Slurm's next backfill pass, usually within 30 s.")
	}
}

func (a *Avail) noteOnNodes(o *Overview, nodes []*node) {
	var unsure, silent, misleading, down, narrowed []string
	for _, n := range nodes {
		if n.Offer != nil && n.Offer.AgentDown {
			down = append(down, n.Name)
			continue
		}
		if slices.ContainsFunc(n.gpus, func(g gpu) bool {
			return n.freeShares(&g) > 0 && g.farCPUs > 0 && n.FreeCPUs-g.farCPUs < n.CPUs/len(n.gpus)
		}) {
			narrowed = append(narrowed, n.Name)
		}
		if n.misleads {
			misleading = append(misleading, n.Name)
		}
		if n.Offer == nil && (strings.Contains(n.GRES, "shard") || strings.Contains(n.GRES, "mps")) {
			silent = append(silent, n.Name)
		} else if n.unsure || slices.ContainsFunc(n.gpus, func(g gpu) bool { return g.isBehind() }) {
			unsure = append(unsure, n.Name)
		}
	}
	if len(silent) > 0 {
		a.note("Shares on %s are left out, since cotenant has published nothing from there.", someOf(silent))
	}
	if len(down) > 0 {
		a.note("Shares on %s are left out, since cotenant's agent is down there. Ask your admin to check cotenantd.", someOf(down))
	}
	if len(narrowed) > 0 {
		a.note("On %s, shares count only the cores that are surely free beside their GPU. With others, this release of Slurm may put a share on a GPU that is held whole.", someOf(narrowed))
	}
	if len(unsure) > 0 {
		a.note("The room on %s is uncertain, since jobs have started or ended after the last word from there.", someOf(unsure))
	}
	if len(misleading) > 0 {
		a.note("On %s, this release of Slurm may give --gres=gpu a GPU that has shares, and the job is then refused. --gpu-share=100%% is safe.", someOf(misleading))
	}
	if o.hidesReservations {
		a.note("Reservations are hidden here. If one lies ahead, only a job whose --time ends before it will start.")
	}
	if !o.SeesAllJobs {
		a.note("Other users' jobs are hidden here. Slurm may be keeping some of this room for one that waits.")
	}
}

// someOf names the first few of a list.
func someOf(names []string) string {
	const most = 3
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

// Draw lays out a row for each partition and type of GPU.
func (a Avail) Draw(s *text.Screen) {
	if len(a.Partitions) == 0 {
		s.Line("No partition that you may use has GPUs.")
		return
	}
	var rows [][]string
	var remarks []string
	for _, p := range a.Partitions {
		for _, t := range p.Types {
			rows = append(rows, append([]string{text.Clean(p.Name), text.Word(t.Type), fmt.Sprintf("%d of %d", t.FreeGPUs, t.GPUs),
				text.Or(p.WaitingJobs, func(count int) string { return text.Number(float64(count)) })}, t.shareCells(s)...))
			place := strings.TrimSpace(p.Name + " " + string(t.Type))
			for i, larger := range t.Larger {
				has := "also has room for"
				if i == 0 && t.LargestShare == 0 {
					has = "has room only if you add options, for"
				}
				remarks = append(remarks, fmt.Sprintf("%s %s %s", place, has, larger.Describe()))
			}
			if t.Guests != nil {
				remarks = append(remarks, place+" "+t.Guests.describe())
			}
			if t.ClosedGPUs > 0 {
				remarks = append(remarks, fmt.Sprintf("%s has %s on nodes that are down, reserved or closed to you.", place, text.Count(t.ClosedGPUs, "GPU")))
			}
			if t.LimitedBy != "" {
				remarks = append(remarks, fmt.Sprintf("%s has more room than you may use: %s.", place, t.LimitedBy))
			}
		}
	}
	s.Table([]string{"Partition", "GPU type", ">Free GPUs", ">Waiting", ">Largest share", ">GPU memory", ">CPUs", "Ask for it with"}, rows)
	if remarks = append(remarks, a.Notes...); len(remarks) > 0 {
		s.Line("")
	}
	for _, remark := range remarks {
		s.Line("%s", text.Clean(remark)) // An option must stay on one line, to be copied.
	}
}

func (t TypeRoom) shareCells(s *text.Screen) []string {
	switch {
	case t.LargestShare > 0:
		return []string{text.Percent(t.LargestShare), text.Size(float64(*t.GPUMemory)), fmt.Sprint(*t.CPUs), s.Paint(text.Cyan, text.Clean(t.Option))}
	case t.isShared:
		return []string{"none", "", "", s.Paint(text.Cyan, text.Clean(t.WholeOption))}
	default:
		return []string{"not shared", "", "", s.Paint(text.Cyan, text.Clean(t.WholeOption))}
	}
}

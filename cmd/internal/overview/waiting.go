package overview

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/cmd/text"
)

// Cause tells scripts why a job waits.
type Cause string

// The causes.
const (
	Held       Cause = "held"
	Dependency Cause = "dependency"
	BeginTime  Cause = "begin_time"
	Limit      Cause = "limit"
	TooLarge   Cause = "too_large"
	Full       Cause = "full"
	Spread     Cause = "spread"
	NoMIGPlace Cause = "mig_place"
	Cores      Cause = "cores"
	HostMemory Cause = "host_memory"
	SetAside   Cause = "nodes_set_aside"
	Priority   Cause = "priority"
	Other      Cause = "other"
)

// Wait is why a job has not started, and what would.
type Wait struct {
	SlurmReason   string     `json:"slurm_reason"`
	Cause         Cause      `json:"cause"`
	Reason        string     `json:"reason"`
	ExpectedStart *time.Time `json:"expected_start"` // Slurm's estimate
	WouldStart    []Choice   `json:"would_start_now"`
}

// WaitsForMIG tells whether a node has said that the job has no place for its MIG instance. Slurm may call such a job running.
func WaitsForMIG(job *slurm.Listed) bool {
	return strings.HasPrefix(job.OurRemark(), "waiting for room")
}

// unknownStart is how far off an estimate stands for none: Slurm takes a job with no time limit to run for a year.
const unknownStart = 300 * 24 * time.Hour

const never = "It will never start as it is"

// Why explains a job that is pending, or that WaitsForMIG. excluded is its --exclude.
func (o *Overview) Why(job *slurm.Listed, asker Asker, excluded string) Wait {
	// The job is in the queue already, and another in its place would add none.
	asker.Quotas = slices.DeleteFunc(slices.Clone(asker.Quotas), func(q slurm.Quota) bool { return q.TRES == slurm.Submitted })
	w, hasRoom := o.whyAlone(job, asker, excluded)
	isTelling := (job.Start.Sub(o.Now) < unknownStart || w.Cause == BeginTime) && !strings.Contains(w.Reason, never)
	if job.Pending() && job.Start.After(o.Now) && isTelling {
		w.ExpectedStart = &job.Start
	}
	leader, _, isPart := strings.Cut(job.DisplayID, "+")
	if !isPart {
		return w
	}
	w.WouldStart = []Choice{}
	for i := 0; hasRoom && i < len(o.Jobs); i++ {
		if part := &o.Jobs[i]; part.JobID != job.JobID && part.Pending() && strings.HasPrefix(part.DisplayID, leader+"+") {
			if other, fits := o.whyAlone(part, asker, ""); !fits {
				w.Cause, w.Reason = other.Cause, fmt.Sprintf("all its parts start together, and part %s waits: %s", part.DisplayID, other.Reason)
				return w
			}
		}
	}
	if hasRoom {
		w.Reason += ". It also needs room for its other parts, since all start together"
	}
	return w
}

// whyAlone takes no account of a job's other parts. It also tells whether nothing that can be seen is in the job's way.
func (o *Overview) whyAlone(job *slurm.Listed, asker Asker, excluded string) (w Wait, hasRoom bool) {
	w = Wait{SlurmReason: job.Reason, WouldStart: []Choice{}}
	if w.Cause, w.Reason = o.byOwnTerms(job); w.Cause != "" {
		return w, w.Cause == Other
	}
	if job.IsGuest() {
		w.Cause, w.Reason = o.whyGuestWaits(job, asker, allowedFor(job, excluded))
		return w, false
	}
	need, allowed := o.needsOf(job), allowedFor(job, excluded)
	own, others := o.groupsFor(job, asker, allowed)
	if len(own) > 0 && len(own[0].kinds) > 0 && need.gres != "gpu" {
		need.perGPU = own[0].kinds[0].perGPU
	}
	if WaitsForMIG(job) {
		w.Cause, w.Reason = NoMIGPlace, "it is "+job.OurRemark()+". Slurm found enough free shards, but on a GPU in MIG mode a share "+
			"also needs a free place of its own size, and other jobs' instances are in the way"
	} else if w.Cause, w.Reason = byKnownLimit(need, own); w.Cause == "" {
		// Whatever holds a job back unseen would hold back another in its place, so none is offered.
		if w.Cause, w.Reason = byUnknownLimit(job); w.Cause != "" {
			return w, false
		}
		s := o.survey(job, need, own, allowed)
		if w.Cause, w.Reason = s.verdict(job, need); s.hasRoom(need) {
			return w, true
		}
		if terms := ownTerms(job, excluded); terms != "" {
			w.Reason += ". It is kept to some nodes by its own " + terms
			if unbound := o.survey(job, need, own, func(*node) bool { return true }); unbound.hasRoom(need) {
				w.Reason += ", and without that there would be room on " + someOf(unbound.ready)
			}
		}
	}
	if need.nodes == 1 {
		w.WouldStart = wouldStart(need, own, others)
	}
	return w, false
}

// groupsFor returns the GPUs that the job asks for, and the others that its owner could ask for.
func (o *Overview) groupsFor(job *slurm.Listed, asker Asker, allowed func(*node) bool) (own, others []*group) {
	nodes := o.gpuNodes(job.JobID)
	for _, p := range o.Partitions {
		isOwn := slices.Contains(strings.Split(job.Partitions, ","), p.Name)
		if !isOwn && !asker.isShown(p) {
			continue
		}
		for _, g := range o.groupsIn(p, nodes, asker, allowed) {
			g.limitTime(job.Limit)
			if isOwn && (job.GPUType == "" || strings.EqualFold(job.GPUType, g.gpuType)) {
				own = append(own, g)
			} else {
				others = append(others, g)
			}
		}
	}
	return own, others
}

// limitTime makes the group's choices keep a job's time limit, or the longest that is allowed there.
func (g *group) limitTime(asked time.Duration) {
	if asked == 0 {
		return
	}
	minutes := min(int(asked.Minutes()), g.limits.most(slurm.Minutes), cmp.Or(int(g.partition.MaxTime.Minutes()), math.MaxInt32))
	g.timeLimit = time.Duration(minutes) * time.Minute
	g.mustNameTime = minutes < int(asked.Minutes())
}

// ownTerms lists the options by which a job has chosen its nodes.
func ownTerms(job *slurm.Listed, excluded string) string {
	var terms []string
	for _, term := range [][2]string{{"--nodelist=", job.Required}, {"--exclude=", excluded}, {"--constraint=", job.Features}} {
		if term[1] != "" {
			terms = append(terms, term[0]+text.Cut(term[1], 60))
		}
	}
	return strings.Join(terms, " and ")
}

// byOwnTerms covers the jobs that wait for something other than room.
func (o *Overview) byOwnTerms(job *slurm.Listed) (Cause, string) {
	release := "`scontrol release " + strings.Split(job.DisplayID, "_[")[0] + "`"
	if cause, reason := whyGuestIsHeldBack(job, release); cause != "" {
		return cause, reason
	}
	switch reason := job.Reason; {
	case reason == "JobHeldUser":
		return Held, "it is on hold. " + release + " lets it go"
	case reason == "JobHeldAdmin":
		return Held, "an admin has put it on hold"
	case strings.Contains(reason, "requeued held") || reason == "JobHoldMaxRequeue":
		return Held, "Slurm put it on hold after a start that failed. " + release + " tries again"
	case WaitsForMIG(job):
		return "", ""
	case reason == "Dependency":
		return Dependency, "it depends on other jobs, by --dependency=" + strings.ReplaceAll(job.Dependency, "(unfulfilled)", "")
	case reason == "DependencyNeverSatisfied":
		return Dependency, "it will never start, since a job that it depends on has ended in another way: " + job.Dependency
	case reason == "BeginTime" && job.Marks.HeldUntil.After(o.Now):
		return BeginTime, "cotenant is choosing a node for it, which takes a few seconds"
	case job.Restart > 0 && job.Eligible.After(o.Now) && (reason == "None" || reason == "BeginTime"):
		return BeginTime, "it has gone back to the queue, and tries again at " + text.Time(job.Eligible) + ". If cotenant sent it back, its output says why"
	case reason == "BeginTime":
		return BeginTime, "it may not start before " + text.Time(job.Eligible)
	case reason == "JobArrayTaskLimit":
		return Limit, "its array runs as many tasks at once as its own limit, the number after %, allows"
	case reason == "PartitionTimeLimit":
		return Limit, "its time limit is longer than its partition allows. Ask for less with --time"
	case reason == "PartitionDown" || reason == "PartitionInactive":
		return SetAside, "its partition is not up"
	case job.Reservation != "":
		return Other, "it waits for its reservation, " + job.Reservation + ", or for room in that"
	case !job.HoldsGPU() && !job.IsGuest():
		return Other, "Slurm's reason is " + reason
	default:
		return "", ""
	}
}

func (o *Overview) needsOf(job *slurm.Listed) needs {
	need := needs{gres: "gpu", gpuType: job.GPUType, count: job.GPUs, cpus: (job.CPUs + job.NodeCount - 1) / job.NodeCount, nodes: job.NodeCount}
	need.minutes = int(job.Limit.Minutes())
	if job.Shards > 0 {
		need.gres, need.count = "shard", job.Shards
	} else if job.MPS > 0 {
		need.gres, need.count = "mps", job.MPS
	}
	if o.setting("SelectTypeParameters", "memory") {
		need.mib = int(job.Memory/share.MiB) / job.NodeCount
	}
	return need
}

// allowedFor applies a job's --nodelist, --exclude and --constraint. Only Slurm can judge a constraint with brackets or counts.
func allowedFor(job *slurm.Listed, excluded string) func(*node) bool {
	required, barred := hostsOf(job.Required), hostsOf(excluded)
	return func(n *node) bool {
		lacks := func(feature string) bool { return !slices.Contains(strings.Split(n.Features, ","), feature) }
		meets := func(all string) bool {
			return !slices.ContainsFunc(strings.FieldsFunc(all, func(r rune) bool { return r == '&' || r == ',' }), lacks)
		}
		return (len(required) < job.NodeCount || slices.Contains(required, n.Name)) && !slices.Contains(barred, n.Name) &&
			(strings.ContainsAny(job.Features, "[(*") || slices.ContainsFunc(strings.Split(job.Features, "|"), meets))
	}
}

func byKnownLimit(need needs, own []*group) (Cause, string) {
	if len(own) == 0 || slices.ContainsFunc(own, func(g *group) bool { return g.exceeded(need) == nil }) {
		return "", ""
	}
	q := *own[0].exceeded(need)
	reason, asked := describeQuota(q), own[0].billed(need).of(q)
	if q.TRES != slurm.Jobs {
		reason += ", and this job asks for " + amountOf(q, asked)
	}
	if asked > q.Most || q.Scope == slurm.AtLeast {
		return Limit, reason + ". " + never
	}
	return Limit, reason + ". It can start when enough of those jobs have ended"
}

func byUnknownLimit(job *slurm.Listed) (Cause, string) {
	for prefix, owner := range map[string]string{"QOS": "QOS " + job.QOS, "Assoc": "account " + job.Account, "Max": "QOS " + job.QOS} {
		if strings.HasPrefix(job.Reason, prefix) {
			return Limit, fmt.Sprintf("a limit of %s holds it back, which Slurm calls %s", owner, job.Reason)
		}
	}
	return "", ""
}

// wouldStart lists the largest requests, up to the job's own, that would start in its place, and then the places where its own would.
func wouldStart(need needs, own, others []*group) []Choice {
	most := 1.0
	if need.gres != "gpu" && need.perGPU > 0 {
		most = min(float64(need.count)/float64(need.perGPU), 1)
	}
	choices, best := []Choice{}, 0.0
	for _, g := range own {
		give := asItComes
		// A job that chose its own cores or host memory must be told to change those too.
		if len(g.kinds) > 0 {
			if cpus, mib := g.host.forShare(need.count, g.kinds); need.gres == "gpu" || need.cpus > cpus || need.mib > mib {
				give = lessHost
			}
		}
		usual, _ := g.largest(most, give)
		for _, c := range append([]Choice{usual}, g.largerThan(usual.Share, most)...) {
			if c.Share > best && !c.isAllOf(need) {
				choices, best = append(choices, c), c.Share
			}
		}
	}
	const mostChoices = 4
	largestFirst := func(a, b Choice) int { return cmp.Compare(b.Share, a.Share) }
	slices.SortStableFunc(choices, largestFirst)
	choices = choices[:min(len(choices), mostChoices-1)]
	for _, g := range others {
		elsewhere := *g
		elsewhere.partition.IsDefault = false // The job's own script may name another.
		if c, _ := elsewhere.largest(most, asItComes); c.Share == most && best < most && len(choices) < mostChoices {
			choices = append(choices, c)
		}
	}
	slices.SortStableFunc(choices, largestFirst)
	return choices
}

// isAllOf tells whether the choice gives up nothing of a job's request for a share, and so would wait as the job does.
func (c Choice) isAllOf(need needs) bool {
	return need.gres != "gpu" && c.Share*float64(need.perGPU) > float64(need.count)-1e-9 && *c.CPUs >= need.cpus &&
		(c.HostMemory == nil || *c.HostMemory >= uint64(need.mib)*share.MiB) && !strings.Contains(string(c.Option), "--time=")
}

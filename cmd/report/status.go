package report

import (
	"cmp"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// Status is the state of some nodes' GPUs.
type Status struct {
	Time  time.Time         `json:"time"`
	Nodes []Node            `json:"nodes"`
	GPUs  []share.GPUStatus `json:"gpus"`
	// Unreported are the running jobs whose nodes have sent no figures yet, so that even their GPUs are unknown.
	Unreported []share.JobStatus `json:"unreported_jobs"`

	users []string // whose jobs were asked for, if not everyone's
}

// Node is one of which there is word.
type Node struct {
	Node   string `json:"node"`
	Driver string `json:"driver"`
	Source string `json:"source"` // "agent", or "slurm" for what the agent last published
}

// NewStatus puts the GPUs of nodes whose agents have answered in one list. An empty list is never null.
func NewStatus(nodes []share.Status) Status { return NewClusterStatus(nodes, nil, nodes) }

// NewClusterStatus is NewStatus for what came through Slurm. An agent's own answer takes the place of its node's.
func NewClusterStatus(nodes []share.Status, unreported []share.JobStatus, answers []share.Status) Status {
	status := Status{GPUs: []share.GPUStatus{}, Unreported: []share.JobStatus{}}
	answerOf := func(name string) int {
		return slices.IndexFunc(answers, func(answer share.Status) bool { return answer.Node == name })
	}
	for _, node := range nodes {
		source := "slurm"
		if at := answerOf(node.Node); at >= 0 {
			node, source = answers[at], "agent"
		}
		status.Time = node.Time
		status.Nodes = append(status.Nodes, Node{Node: node.Node, Driver: node.Driver, Source: source})
		for _, gpu := range node.GPUs {
			gpu.Node = cmp.Or(gpu.Node, node.Node)
			gpu.Jobs = append([]share.JobStatus{}, gpu.Jobs...)
			slices.SortFunc(gpu.Jobs, func(a, b share.JobStatus) int { return cmp.Compare(a.JobID, b.JobID) })
			gpu.MIGInstances = append([]share.MIGInstance{}, gpu.MIGInstances...)
			gpu.MIGFits = append([]string{}, gpu.MIGFits...)
			if source == "agent" && gpu.Held == nil { // An older agent does not say.
				gpu.Held = new(heldPart(gpu))
			}
			addAges(&gpu, node.Time, source == "agent")
			status.GPUs = append(status.GPUs, gpu)
		}
	}
	for _, job := range unreported {
		if answerOf(job.Node) < 0 {
			status.Unreported = append(status.Unreported, job)
		}
	}
	return status
}

// addAges dates a GPU's figures by its jobs', where they are sums of those.
func addAges(gpu *share.GPUStatus, now time.Time, fromAgent bool) {
	var oldest float64
	for i := range gpu.Jobs {
		if job := &gpu.Jobs[i]; job.Now != nil && !job.Now.Time.IsZero() {
			job.AgeSeconds = new(max(now.Sub(job.Now.Time).Seconds(), 0))
			oldest = max(oldest, *job.AgeSeconds)
		}
	}
	if gpu.Busy != nil || gpu.MemoryUsed != nil || fromAgent && gpu.Watts != nil {
		gpu.AgeSeconds = &oldest
	}
}

// Of keeps the GPUs on which these users have jobs, with all their jobs, or every GPU if none is named.
func (st Status) Of(users []string) Status {
	if len(users) == 0 {
		return st
	}
	theirs := func(job share.JobStatus) bool { return slices.Contains(users, job.User) }
	st.GPUs = slices.DeleteFunc(slices.Clone(st.GPUs), func(gpu share.GPUStatus) bool { return !slices.ContainsFunc(gpu.Jobs, theirs) })
	st.Unreported = slices.DeleteFunc(slices.Clone(st.Unreported), func(job share.JobStatus) bool { return !theirs(job) })
	st.users = users
	return st
}

// IsThroughSlurm tells whether any node's figures are those that it last published.
func (st Status) IsThroughSlurm() bool {
	return slices.ContainsFunc(st.Nodes, func(node Node) bool { return node.Source == "slurm" })
}

func age(seconds float64) string { return text.Span(math.Round(seconds)) }

func gpuName(gpu share.GPUStatus) string {
	return text.Clean(gpu.Node + " " + filepath.Base(cmp.Or(gpu.Device, shortUUID(gpu.UUID))))
}

func watts(value float64) string { return fmt.Sprintf("%.0f W", value) }

func usedOf(used *float64, held float64) string {
	return text.Or(used, text.Size) + " of " + text.Size(held)
}

func heldPart(gpu share.GPUStatus) (part float64) {
	for _, job := range gpu.Jobs {
		part += job.Share
	}
	return part
}

// countJobs has a + where the GPU has more jobs than are listed on it.
func countJobs(gpu share.GPUStatus) string {
	const roundingError = 1e-6
	if gpu.Held != nil && *gpu.Held > heldPart(gpu)+roundingError {
		return fmt.Sprint(max(len(gpu.Jobs), 1), "+")
	}
	return fmt.Sprint(len(gpu.Jobs))
}

func sample(job share.JobStatus) share.Sample {
	if job.Now == nil {
		return share.Sample{}
	}
	return *job.Now
}

// countedMemory is what to set beside a job's limit. With its CUDA context, a job that had filled its share would seem to be past it.
func countedMemory(job share.JobStatus) *float64 {
	if now := sample(job); job.MemoryLimit != nil && now.GPUAllocated != nil {
		return now.GPUAllocated
	}
	return sample(job).GPUMemory
}

// Draw lays out a table of GPUs, their MIG instances, and a table of jobs.
func (st Status) Draw(s *text.Screen) {
	var gpus, jobs [][]string
	for _, gpu := range st.GPUs {
		gpus = append(gpus, []string{
			gpuName(gpu), text.Word(gpu.Name), text.Word(gpu.Mode), countJobs(gpu), text.Or(gpu.Held, text.Percent),
			text.Or(gpu.Busy, text.Percent), usedOf(gpu.MemoryUsed, float64(gpu.MemoryBytes)), text.Or(gpu.Watts, watts), text.Or(gpu.AgeSeconds, age),
		})
		for _, job := range gpu.Jobs {
			jobs = append(jobs, append([]string{gpuName(gpu)}, st.jobCells(s, job, false)...))
		}
	}
	for _, job := range st.Unreported {
		jobs = append(jobs, append([]string{text.Clean(job.Node)}, st.jobCells(s, job, false)...))
	}
	if len(gpus)+len(jobs) == 0 && len(st.users) > 0 {
		s.Line("No GPU has a job of %s that you may see.", text.Clean(strings.Join(st.users, " or ")))
		return
	}
	if len(gpus) > 0 {
		s.Table([]string{"GPU", "Model", "Mode", ">Jobs", ">Held", ">Busy", ">Memory", ">Power", ">Age"}, gpus)
	}
	for _, gpu := range st.GPUs {
		if layout := migLayout(s, gpu); layout != "" {
			s.Line("%s  %s", gpuName(gpu), layout)
		}
		for _, line := range describeGuests(gpu) {
			s.Line("%s  %s", gpuName(gpu), line)
		}
	}
	if len(jobs) > 0 {
		s.Line("")
		s.Table(append([]string{"GPU"}, jobHeadings...), jobs)
	}
	st.drawFootnote(s)
	if slices.ContainsFunc(st.GPUs, func(gpu share.GPUStatus) bool { return strings.HasSuffix(countJobs(gpu), "+") }) {
		s.Line("%s", s.Paint(text.Dim, "A + under Jobs stands for jobs without figures, or hidden from you. Where no job gives the mode, it is shown as shared."))
	}
}

func (st Status) drawFootnote(s *text.Screen) {
	if st.IsThroughSlurm() {
		s.Line("")
		s.Line("%s", s.Paint(text.Dim, "Age is the time since the node sent the figures. A dash stands for one that has not come, or that you may not see."))
	}
}

var jobHeadings = []string{"JobID", "JobName", "User", ">Share", "Limit", ">Busy", ">Memory", ">CPUs", ">Age", ">Elapsed"}

func (st Status) jobCells(s *text.Screen, job share.JobStatus, gauges bool) []string {
	now := sample(job)
	busy := text.Or(now.GPUBusy, text.Percent)
	if job.Paused != "" {
		busy = s.Paint(text.Yellow, text.Clean(job.Paused))
	} else if gauges {
		busy = fmt.Sprintf("%s %4s", s.Gauge(now.GPUBusy, 8, text.Green), busy)
	}
	held := text.Percent(job.Share)
	if job.Mode == share.Guest {
		held = "guest"
	} else if job.Share > 1 {
		held = text.GPUs(job.Share)
	}
	return []string{
		text.Word(job.DisplayID), text.Cut(text.Word(job.Name), 16), text.Word(job.User), held, limitOf(job.Allocation), busy,
		usedOf(countedMemory(job), fleet.MemoryHeld(job.Allocation)),
		fmt.Sprintf("%s of %d", text.Or(now.CPUCores, func(cores float64) string { return fmt.Sprintf("%.1f", cores) }), job.CPUs),
		text.Or(job.AgeSeconds, age), text.Clock(max(st.Time.Sub(job.Start).Seconds(), 0)),
	}
}

// limitOf is the most of the GPU's compute that a job can use.
func limitOf(held share.Allocation) string {
	switch {
	case held.MIGProfile != nil:
		return text.Clean(*held.MIGProfile)
	case held.Cap == "":
		return text.Unknown
	case held.Cap == share.Uncapped || held.ComputeLimit >= 1:
		return "none"
	default:
		return text.Percent(held.ComputeLimit)
	}
}

// migLayout draws the instances in the order of their memory slices, with a dot for each free slice before one.
func migLayout(s *text.Screen, gpu share.GPUStatus) string {
	if len(gpu.MIGInstances) == 0 && gpu.Mode != string(share.MIG) && len(gpu.MIGFits) == 0 {
		return ""
	}
	layout, next := "MIG ", 0
	for _, instance := range slices.SortedFunc(slices.Values(gpu.MIGInstances), func(a, b share.MIGInstance) int { return a.Start - b.Start }) {
		owner, style := instance.State, text.Yellow
		if instance.JobID != nil {
			owner, style = fmt.Sprint("job ", *instance.JobID), text.Green
		}
		layout += strings.Repeat("·", max(instance.Start-next, 0)) + s.Paint(style, text.Clean("["+instance.Profile+" "+owner+"]"))
		next = instance.Start + instance.Slices
	}
	if len(gpu.MIGFits) == 0 {
		return layout + "  no room left"
	}
	return layout + "  room for " + text.Clean(strings.Join(gpu.MIGFits, ", "))
}

// History is the recent busy fractions of each GPU, by UUID.
type History map[string][]*float64

const historyLength = 20

// Add takes in a status.
func (h History) Add(status Status) {
	for _, gpu := range status.GPUs {
		recent := append(h[gpu.UUID], gpu.Busy)
		h[gpu.UUID] = recent[max(len(recent)-historyLength, 0):]
	}
}

// DrawTop lays out one frame of `cotenant top`.
func (st Status) DrawTop(s *text.Screen, history History) {
	for i, gpu := range st.GPUs {
		if i > 0 {
			s.Line("")
		}
		power := ""
		if gpu.Watts != nil {
			power = watts(*gpu.Watts)
		}
		s.Line("%s  %s  %s  %s held  %s", s.Paint(text.Bold, gpuName(gpu)), text.Word(gpu.Name),
			s.Paint(text.Cyan, text.Word(gpu.Mode)), text.Or(gpu.Held, text.Percent), power)
		if gpu.Busy != nil || gpu.MemoryUsed != nil {
			drawLoad(s, gpu, history[gpu.UUID])
		}
		if layout := migLayout(s, gpu); layout != "" {
			s.Line("%s", layout)
		}
		for _, line := range describeGuests(gpu) {
			s.Line("%s", line)
		}
		var rows [][]string
		for _, job := range gpu.Jobs {
			rows = append(rows, st.jobCells(s, job, true)[:len(jobHeadings)-1]) // without Elapsed, to fit a terminal
		}
		if len(rows) > 0 {
			s.Table(jobHeadings[:len(jobHeadings)-1], rows)
		}
	}
	var rows [][]string
	for _, job := range st.Unreported {
		rows = append(rows, slices.Concat([]string{text.Clean(job.Node)}, st.jobCells(s, job, false)[:4], []string{text.Clean(job.Paused)}))
	}
	if len(rows) > 0 {
		s.Line("")
		s.Line("Jobs of which no figures have come yet")
		s.Table(slices.Concat([]string{"Node"}, jobHeadings[:4], []string{""}), rows)
	}
	st.drawFootnote(s)
}

func drawLoad(s *text.Screen, gpu share.GPUStatus, recent []*float64) {
	var trend strings.Builder
	for _, busy := range recent {
		trend.WriteString(text.Spark(busy))
	}
	memory := float64(gpu.MemoryBytes)
	s.Line("busy %s %5s   memory %s %s  %s", s.Gauge(gpu.Busy, 10, text.Green), text.Or(gpu.Busy, text.Percent),
		s.Gauge(ratio(gpu.MemoryUsed, &memory), 10, text.Cyan), usedOf(gpu.MemoryUsed, memory), s.Paint(text.Green, trend.String()))
}

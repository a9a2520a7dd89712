package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
	"cotenant/cmd/internal/overview"
	"cotenant/cmd/report"
	"cotenant/cmd/text"
)

// explanation is why a job got what it did. A reason is null where cotenant made no such choice,
// or no record of it is left.
type explanation struct {
	JobID       *uint32            `json:"job_id"`
	DisplayID   string             `json:"display_id"`
	State       fleet.Text         `json:"state"`
	Size        fleet.Text         `json:"size_reason"`
	GPUType     fleet.Text         `json:"gpu_type_reason"`
	SteeredTo   fleet.Text         `json:"steered_to"`
	Steering    fleet.Text         `json:"steering_reason"`
	Busy        *float64           `json:"expected_gpu_busy"`
	Bursty      *bool              `json:"expected_bursty"`
	Allocations []share.Allocation `json:"allocations"`
	Waiting     *overview.Wait     `json:"waiting"` // null for a job that has started
	Refusal     fleet.Text         `json:"refusal"` // null unless its node did not let it start

	marksKnown bool
	required   string // its --nodelist, while slurmctld knows it
}

func explainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain [JOBID]",
		Short: "Say why a job waits, or why it got its share, its node and its mode",
		Long: `Say why a job waits and what would start at once, or why it got its share, its node and its mode.
The job may be pending, running or ended. Inside a job you may leave the id out.

Without accounting, the reasons for the share and the node last only as long as squeue knows the job.`,
		Example:           "  cotenant explain 41\n  cotenant explain 41_3 --json",
		ValidArgsFunction: completeJobID,
		RunE: func(cmd *cobra.Command, args []string) error {
			ids, err := namedJobs("explain", args, false)
			if err != nil {
				return err
			}
			if len(ids) > 1 {
				ids, _ = namedJobs("explain", args, true) // An array's pending tasks wait as one job.
			}
			result, err := explain(cmd.Context(), liveSource(cmd), ids[0])
			if err != nil {
				return err
			}
			return show(cmd, result, result.draw)
		},
	}
	addJSONFlag(cmd)
	return cmd
}

func explain(ctx context.Context, source *fleet.Source, id fleet.ID) (explanation, error) {
	client := slurm.Client{BinDir: source.Site.SlurmBinDir}
	e := explanation{DisplayID: id.Display, Allocations: []share.Allocation{}}
	id.All = false
	queue, _ := client.Find(ctx, id.JobRef) // the records may answer where slurmctld does not
	if at := slices.IndexFunc(queue, func(job slurm.Listed) bool {
		return job.Is(id.JobRef) && (job.HoldsGPU() || job.IsGuest() || job.Pending())
	}); at >= 0 {
		job := queue[at]
		e.JobID, e.State, e.required = &job.JobID, fleet.Text(job.State), job.Required
		e.add(job.Marks)
		if job.Pending() || overview.WaitsForMIG(&job) {
			return e, e.addWait(ctx, source, job)
		}
	}
	runs, err := source.Find(ctx, id)
	if err != nil && e.marksKnown {
		source.Warn(err.Error())
		return e, nil
	}
	if err != nil {
		return e, err
	}
	last := runs[len(runs)-1]
	e.JobID, e.DisplayID = last.JobID, last.DisplayID
	e.State = cmp.Or(e.State, last.State)
	e.Allocations, e.Refusal = last.Allocations(), fleet.Text(report.Refusal(last))
	if !e.marksKnown {
		if records, _ := client.Comments(ctx, slurm.CommentField{Name: "AdminComment"}, []string{last.DisplayID}); len(records) > 0 {
			e.add(slurm.ParseMarks(records[len(records)-1].Comment))
		}
	}
	return e, nil
}

func (e *explanation) addWait(ctx context.Context, source *fleet.Source, job slurm.Listed) error {
	cluster, err := fetchCluster(ctx, overview.AllPartitions)
	if err != nil {
		return err
	}
	asker := overview.Asker{User: job.User, Account: job.Account, QOS: job.QOS}
	if err := cluster.ReadLimits(ctx, &asker); err != nil {
		source.Warn(err.Error())
	}
	excluded, err := slurm.Client{BinDir: source.Site.SlurmBinDir}.ExclusionOf(ctx, job.JobID)
	e.Waiting = new(cluster.Why(&job, asker, excluded))
	return err
}

func (e *explanation) add(marks slurm.Marks) {
	e.marksKnown, e.Size, e.GPUType = true, fleet.Text(marks.Size), fleet.Text(marks.MIG)
	if marks.Use != nil {
		e.Busy, e.Bursty = &marks.Use.Busy, &marks.Use.Bursty
	}
	if steering := marks.Steering; steering != nil {
		e.SteeredTo, e.Steering = fleet.Text(steering.Node), fleet.Text(steering.Reason)
	} else if marks.HeldUntil.After(time.Now()) {
		e.Steering = "it is held until " + fleet.Text(text.Time(marks.HeldUntil)) + " at most, for the co-scheduler to choose a node"
	}
}

func (e explanation) draw(screen *text.Screen) {
	screen.Line("%s %s", screen.Paint(text.Bold, "Job "+text.Clean(e.DisplayID)), text.Clean(e.State))
	say := func(topic, sentence string) {
		screen.Paragraph(screen.Paint(text.Dim, fmt.Sprintf("  %-9s", topic)), text.Clean(sentence)+".")
	}
	if e.Waiting != nil {
		e.drawWait(screen, say)
	} else if e.marksKnown {
		say("Share", cmp.Or(string(e.Size), "as the job asked"))
		say("History", e.history())
		say("Node", e.node())
	} else {
		say("Share", "unknown, as is the reason for its node: Slurm has forgotten the job, and has no accounting")
	}
	if e.GPUType != "" {
		say("GPU", "one in MIG mode, since "+string(e.GPUType))
	}
	if e.Refusal != "" {
		say("Refused", strings.TrimSuffix(string(e.Refusal), "."))
		return
	}
	var modes []string
	for _, held := range e.Allocations {
		mode := fmt.Sprintf("%s on %s, with %s: %s", held.Mode, held.Node, describeTerms(held), cmp.Or(held.Reason, "the reason was not kept"))
		if held.Mode == share.Whole && held.GRES == "gpu" {
			mode = "whole on " + held.Node + ": it shares no GPU there, so nothing is limited"
		}
		modes = append(modes, mode)
	}
	for _, mode := range slices.Compact(modes) {
		say("Mode", mode)
	}
}

// drawWait leaves out the choices that cotenant has not made.
func (e explanation) drawWait(screen *text.Screen, say func(topic, sentence string)) {
	wait := e.Waiting
	say("Waiting", wait.Reason)
	if wait.ExpectedStart != nil && wait.Cause != overview.BeginTime {
		say("Expected", "Slurm's estimate of its start is "+text.Time(*wait.ExpectedStart))
	}
	if e.Size != "" {
		say("Share", string(e.Size))
	}
	if e.Busy != nil {
		say("History", e.history())
	}
	if e.Steering != "" {
		say("Node", e.node())
	}
	if len(wait.WouldStart) > 0 {
		screen.Line("")
		screen.Line("%s", screen.Paint(text.Bold, "Submitted in its place, this would start now"))
	}
	for _, choice := range wait.WouldStart {
		screen.Line("  %s", text.Clean(choice.Describe()))
	}
}

func describeTerms(held share.Allocation) string {
	switch {
	case held.Mode == share.Guest:
		return "only the time that others leave idle"
	case held.ComputeLimit == held.Share || held.ComputeLimit == 1:
		return text.GPUs(held.Share)
	default:
		return fmt.Sprintf("%s, and a limit of %s of its compute", text.GPUs(held.Share), text.Percent(held.ComputeLimit))
	}
}

func (e explanation) history() string {
	switch {
	case e.Busy == nil:
		return "no earlier run of this job was known when it was submitted"
	case *e.Bursty:
		return "earlier runs kept the GPU busy " + text.Percent(*e.Busy) + " of the time, in bursts with long gaps"
	default:
		return "earlier runs kept the GPU busy " + text.Percent(*e.Busy) + " of the time"
	}
}

func (e explanation) node() string {
	if e.SteeredTo == "" && e.Steering == "" && e.required != "" {
		return "as the job asked, with --nodelist=" + e.required
	}
	if e.SteeredTo == "" {
		return cmp.Or(string(e.Steering), "left to Slurm")
	}
	sentence := fmt.Sprintf("steered to %s: %s", e.SteeredTo, e.Steering)
	if len(e.Allocations) > 0 && e.Allocations[0].Node != string(e.SteeredTo) {
		sentence += ". Slurm started it on " + e.Allocations[0].Node + " instead"
	}
	return sentence
}

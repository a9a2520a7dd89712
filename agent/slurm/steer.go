package slurm

import (
	"context"
	"fmt"
	"hash/crc32"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
)

// Marks are what the submit filter and the co-scheduler have written in a job's AdminComment, each
// as [cotenant-KIND: TEXT]. They are in lower case, so that they survive sacctmgr.
type Marks struct {
	Size   string // why its history gave the job its share, or did not
	MIG    string // why the job was sent to a GPU in MIG mode
	Use    *MarkedUse
	Advice *MarkedAdvice

	Options *share.Options `json:",omitzero"` // the job's own, where its steps may bring another component's, or none
	Work    MarkedWork     `json:",omitzero"`
	Policy  MarkedPolicy   `json:",omitzero"` // the mode and limit of its policy when it was submitted

	HeldUntil time.Time // the start time that the filter gave it, for the co-scheduler to have a say
	Mode      string    // its --gpu-mode, if it was held
	Steering  *Steering
}

// MarkedUse is what earlier runs say of a job.
type MarkedUse struct {
	Busy   float64
	Bursty bool
}

// MarkedAdvice is the mode that the speed model chose for a job, should it be the first on its GPU.
type MarkedAdvice struct {
	Mode   share.Mode // MPS or time slices
	Cap    float64    // the ceiling on its threads, wherever it runs under MPS
	Reason string
}

func (a MarkedAdvice) String() string {
	return fmt.Sprintf("%s cap=%.3f; %s", a.Mode, a.Cap, MarkText(a.Reason))
}

func parseAdvice(text string) *MarkedAdvice {
	facts, reason, _ := strings.Cut(text, "; ")
	a := MarkedAdvice{Reason: capitals.Replace(reason)}
	_, err := fmt.Sscanf(facts, "%s cap=%f", &a.Mode, &a.Cap)
	if valid := a.Cap > 0 && a.Cap <= 1 && (a.Mode == share.MPS || a.Mode == share.Timeslice); err != nil || !valid {
		return nil
	}
	return &a
}

// Steering holds all that is needed to undo itself, so that no other record has to survive a crash.
type Steering struct {
	Node   string
	Until  time.Time
	Own    string // the owner's ExcNodeList
	Reason string
	sum    uint32 // the checksum of the list that replaced Own
}

var (
	holdMark = regexp.MustCompile(`\[cotenant-hold: [^\]]*\] ?`)
	capitals = strings.NewReplacer("gpu", "GPU", "cpu", "CPU", "gib", "GiB", "mib", "MiB", " mps", " MPS", " mig ", " MIG ")
)

// ParseMarks passes over other text, and over a mark that it cannot read.
func ParseMarks(comment string) (marks Marks) {
	for _, mark := range strings.Split(comment, "[cotenant-")[1:] {
		mark, _, closed := strings.Cut(mark, "]")
		kind, text, named := strings.Cut(mark, ": ")
		if !closed || !named {
			continue
		}
		switch kind {
		case "size":
			marks.Size = strings.ReplaceAll(capitals.Replace(text), "--GPU", "--gpu")
			marks.Size = strings.ReplaceAll(marks.Size, "one_GPU", "one_gpu")
		case "mig":
			marks.MIG = capitals.Replace(text)
		case "use":
			var use MarkedUse
			if _, err := fmt.Sscanf(text, "busy=%f bursty=%t", &use.Busy, &use.Bursty); err == nil && use.Busy >= 0 && use.Busy <= 1 {
				marks.Use = &use
			}
		case "mode":
			marks.Advice = parseAdvice(text)
		case "options":
			marks.Options = parseOptions(text)
		case "work":
			marks.Work = parseWork(text)
		case "policy":
			marks.Policy = parseTerms(text)
		case "hold":
			var until int64
			if _, err := fmt.Sscanf(text, "until=%d mode=%s", &until, &marks.Mode); err == nil {
				marks.HeldUntil = time.Unix(until, 0)
			}
		case "steer":
			marks.Steering = parseSteering(text)
		}
	}
	return marks
}

func parseSteering(text string) *Steering {
	var s Steering
	var until int64
	facts, reason, _ := strings.Cut(text, "; ")
	if _, err := fmt.Sscanf(facts, "to=%s until=%d sum=%x own=%s", &s.Node, &until, &s.sum, &s.Own); err != nil {
		return nil
	}
	s.Node, s.Own = unescapeMark(s.Node), unescapeMark(s.Own)
	s.Until = time.Unix(until, 0)
	s.Reason = capitals.Replace(reason)
	return &s
}

func (s Steering) mark() string {
	return fmt.Sprintf("[cotenant-steer: to=%s until=%d sum=%x own=%s; %s]",
		escapeMark(s.Node), s.Until.Unix(), s.sum, escapeMark(s.Own), MarkText(s.Reason))
}

// MarkText makes one of our own sentences fit for a mark.
func MarkText(text string) string {
	return strings.Map(func(r rune) rune {
		if strings.ContainsRune("[]|", r) || !SurvivesSacctmgr(string(r)) {
			return -1
		}
		return r
	}, strings.ToLower(text))
}

// escapeMark writes "-" for nothing: no host list is that.
func escapeMark(text string) string {
	if text == "" {
		return "-"
	}
	var escaped strings.Builder
	for _, b := range []byte(text) {
		if b >= 'a' && b <= 'z' || b >= '0' && b <= '9' || b == '-' || b == ',' || b == '.' {
			escaped.WriteByte(b)
		} else {
			fmt.Fprintf(&escaped, "%%%02x", b)
		}
	}
	return escaped.String()
}

func unescapeMark(text string) string {
	if text == "-" {
		return ""
	}
	plain, _ := url.PathUnescape(text)
	return plain
}

// sumOf does not depend on how Slurm chooses to write the list.
func sumOf(hostList string) uint32 {
	hosts, _ := ExpandHosts(hostList)
	slices.Sort(hosts)
	return crc32.ChecksumIEEE([]byte(strings.Join(slices.Compact(hosts), ",")))
}

// InForce tells whether a job's ExcNodeList is still the one that the steering gave it. One that
// anybody else has set since is theirs.
func (s *Steering) InForce(excluded string) bool {
	return s != nil && s.sum == sumOf(excluded) && s.sum != sumOf(s.Own)
}

// readMarks also gives back the owner's own ExcNodeList, for whoever requeues the job.
func (j *Job) readMarks(text string) {
	j.AdminComment = freeText(text, "AdminComment")
	j.Marks = ParseMarks(j.AdminComment)
	j.Work = j.Marks.Work.ID
	if j.Marks.Steering.InForce(j.Excluded) {
		j.Excluded = j.Marks.Steering.Own
	}
}

// Steer lets a held job start, away from some nodes. It is one call, so the change and its record
// are made together or not at all.
func (c Client) Steer(ctx context.Context, job Queued, steering Steering, avoid []string) error {
	changes := []string{"StartTime=now"}
	excluded := strings.Trim(steering.Own+","+strings.Join(avoid, ","), ",")
	if len(avoid) > 0 {
		changes = append(changes, "ExcNodeList="+excluded)
	}
	steering.sum = sumOf(excluded)
	comment := strings.TrimSpace(strings.TrimSpace(holdMark.ReplaceAllString(job.AdminComment, "")) + " " + steering.mark())
	return c.Update(ctx, job.DisplayID, append(changes, "AdminComment="+comment)...)
}

// Release lets a held job start wherever Slurm likes.
func (c Client) Release(ctx context.Context, job Queued) error {
	return c.Update(ctx, job.DisplayID, "StartTime=now")
}

// Lift gives a steered job its owner's ExcNodeList back.
func (c Client) Lift(ctx context.Context, job Queued) error {
	return c.Update(ctx, job.DisplayID, "ExcNodeList="+job.Marks.Steering.Own)
}

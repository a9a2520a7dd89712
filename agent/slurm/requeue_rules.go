package slurm

import (
	"math"
	"regexp"
	"strconv"
	"time"
)

// RequeueRules say what a requeue costs a job on one cluster.
type RequeueRules struct {
	Pause time.Duration // for which Slurm keeps a requeued job from starting

	multifactor bool
	ageWeight   float64
	maxAge      time.Duration
}

var (
	requeueDelay     = regexp.MustCompile(`(?i)\brequeue_delay=(\d+)`)
	credentialExpiry = regexp.MustCompile(`(?i)\bcred_expire=(\d+)`)
)

// RequeueRulesOf reads the result of Client.Settings.
func RequeueRulesOf(settings map[string]string) RequeueRules {
	const defaultExpiry, leastExpiry = 120, 5
	seconds := defaultExpiry
	if match := requeueDelay.FindStringSubmatch(settings["SchedulerParameters"]); match != nil {
		seconds, _ = strconv.Atoi(match[1])
	} else if match := credentialExpiry.FindStringSubmatch(settings["AuthInfo"]); match != nil {
		if given, _ := strconv.Atoi(match[1]); given >= leastExpiry {
			seconds = given
		}
	}
	rules := RequeueRules{Pause: time.Duration(seconds+1) * time.Second, multifactor: settings["PriorityType"] == "priority/multifactor"}
	rules.ageWeight, _ = strconv.ParseFloat(settings["PriorityWeightAge"], 64)
	rules.maxAge = parseLimit(settings["PriorityMaxAge"])
	return rules
}

// IsPaused tells whether a pending job's start time is the one that its requeue gave it, and not its owner's.
// A job that is requeued in the second of its submission gets the next second as its new one.
func (r RequeueRules) IsPaused(job Job) bool {
	pause := job.Eligible.Sub(job.Submit)
	return pause == r.Pause || pause > 0 && pause == r.Pause-time.Second
}

// PointsLost is the priority that puts a running job back in its place after a requeue. That is its
// age when it started, and one point more, since Slurm breaks ties by the submit time that a requeue
// renews. Other priority plugins leave a requeued job its priority.
func (r RequeueRules) PointsLost(job Job) int {
	if !r.multifactor {
		return 0
	}
	if job.Accrued.IsZero() || r.maxAge <= 0 {
		return 1
	}
	age := min(max(job.Start.Sub(job.Accrued), 0), r.maxAge)
	return int(math.Ceil(r.ageWeight*age.Seconds()/r.maxAge.Seconds())) + 1
}

// parseLimit reads [DAYS-]HH:MM:SS. It is 0 for UNLIMITED and the like.
func parseLimit(text string) time.Duration {
	seconds, err := parseElapsed(text)
	if err != nil {
		return 0
	}
	return time.Duration(seconds) * time.Second
}

// parseJobLimit is 0 for the year that stands for no limit, since Slurm shows a longer one as INVALID.
func parseJobLimit(text string) time.Duration {
	if limit := parseLimit(text); limit != noLimit {
		return limit
	}
	return 0
}

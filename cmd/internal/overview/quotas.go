package overview

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"cotenant/agent/slurm"
	"cotenant/cmd/text"
)

// quotas are the limits that hold for one asker in one partition.
type quotas []slurm.Quota

// quotasIn applies Slurm's order: of two limits on the same thing, the partition's QOS comes before the
// job's, and that before the association's. Totals of the user and of the account both hold.
func (a Asker) quotasIn(p slurm.Partition) (holding quotas) {
	for _, qos := range []string{p.QOS, a.QOS} {
		for _, q := range a.Quotas {
			if qos != "" && strings.EqualFold(q.QOS, qos) && !holding.cover(q) {
				holding = append(holding, q)
			}
		}
	}
	ofQOS := slices.Clone(holding)
	for _, q := range a.Quotas {
		inherited := !q.Own && q.Scope != slurm.PerGroup // The user's own association has those too, or better ones.
		if q.QOS == "" && !inherited && (q.Partition == "" || q.Partition == p.Name) && !ofQOS.cover(q) {
			holding = append(holding, q)
		}
	}
	return holding
}

func (all quotas) cover(q slurm.Quota) bool {
	return slices.ContainsFunc(all, func(other slurm.Quota) bool { return other.Scope == q.Scope && other.TRES == q.TRES })
}

// most is the most of a TRES that one job on one node could ever have.
func (all quotas) most(tres string) int {
	most := math.MaxInt32
	for _, q := range all {
		if q.TRES == tres && q.Scope != slurm.AtLeast {
			most = min(most, q.Most)
		}
	}
	return most
}

// left is the most of a TRES that a job on one node could have now.
func (all quotas) left(tres string) int {
	left := math.MaxInt32
	for _, q := range all {
		if q.TRES == tres && q.Scope != slurm.AtLeast {
			left = min(left, q.Most-q.Used)
		}
	}
	return left
}

// amount is what the job takes of a TRES on each node.
func (need needs) amount(tres string) int {
	switch tres {
	case "node":
		return 1
	case "cpu":
		return need.cpus
	case "mem":
		return need.mib
	case "gres/" + need.gres, "gres/" + need.gres + ":" + strings.ToLower(need.gpuType):
		return need.count
	case slurm.MilliGPUTRES:
		return 1000 * need.count / max(need.perGPU, 1)
	default:
		return 0
	}
}

func (need needs) total(tres string) int { return need.amount(tres) * max(need.nodes, 1) }

func (need needs) of(q slurm.Quota) int {
	switch {
	case q.TRES == slurm.Jobs || q.TRES == slurm.Submitted:
		return 1
	case q.TRES == slurm.Minutes:
		return need.minutes
	case q.TRES == slurm.Billing:
		return need.bill
	case q.Scope == slurm.PerNode:
		return need.amount(q.TRES)
	default:
		return need.total(q.TRES)
	}
}

// exceeded returns the first limit that a job would pass, or nil.
func (all quotas) exceeded(need needs) *slurm.Quota {
	for i, q := range all {
		switch amount := need.of(q); {
		case q.Scope == slurm.AtLeast:
			if q.TRES == "gres/gpu" && amount < q.Most {
				return &all[i]
			}
		case q.TRES == "node" && amount <= q.Most: // A job that joins a node of the same user's adds nothing to a total.
		case amount > 0 && amount+q.Used > q.Most:
			return &all[i]
		}
	}
	return nil
}

func amountOf(q slurm.Quota, count int) string {
	name, gpuType, _ := strings.Cut(strings.TrimPrefix(q.TRES, "gres/"), ":")
	switch name {
	case "mem":
		return text.Size(float64(count)*(1<<20)) + " of host memory"
	case slurm.MilliGPUTRES:
		return text.GPUs(float64(count) / 1000)
	case slurm.Billing:
		return text.Count(count, "billing unit")
	case slurm.Minutes:
		return "a time limit of " + text.Span(float64(60*count))
	case "mps":
		return fmt.Sprint(count, " mps")
	}
	nouns := map[string]string{slurm.Jobs: "running job", slurm.Submitted: "queued or running job", "cpu": "CPU", "gpu": "whole GPU", "shard": "shard", "node": "node"}
	return text.Count(count, strings.TrimSpace(gpuType+" "+nouns[name]))
}

// describeQuota is a sentence with no full stop.
func describeQuota(q slurm.Quota) string {
	owner, total := "QOS "+q.QOS, "for all its jobs together"
	if q.QOS == "" {
		owner = "account " + q.Account
	}
	if q.Scope == slurm.AtLeast {
		return fmt.Sprintf("%s demands at least %s for a job", owner, amountOf(q, q.Most))
	}
	if q.Own {
		total = "for this user"
	}
	scope := map[slurm.Scope]string{
		slurm.PerJob: "for a job", slurm.PerNode: "on a node", slurm.PerUser: "for each user", slurm.PerAccount: "for each account", slurm.PerGroup: total,
	}[q.Scope]
	sentence := fmt.Sprintf("%s allows %s %s", owner, amountOf(q, q.Most), scope)
	if q.Used > 0 && (q.TRES == slurm.Jobs || q.TRES == slurm.Submitted) {
		sentence += fmt.Sprintf(", with %d already", q.Used)
	} else if q.Used > 0 {
		sentence += ", with " + amountOf(q, q.Used) + " in use"
	}
	return sentence
}

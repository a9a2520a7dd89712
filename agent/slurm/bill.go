package slurm

import (
	"strconv"
	"strings"
)

// Billing is the TRES that counts what jobs cost.
const Billing = "billing"

// Bill is the billing of a job that has these amounts of each TRES, with memory in MiB.
// byLargest is PriorityFlags=MAX_TRES, under which only the dearest of a node's resources counts.
func (p Partition) Bill(amountOf func(tres string) int, byLargest bool) int {
	weights := strings.ToLower(p.rules["TRESBillingWeights"])
	if weights == "" {
		return amountOf("cpu")
	}
	var sum, largest float64
	for item := range strings.SplitSeq(weights, ",") {
		name, text, _ := strings.Cut(item, "=")
		number := strings.TrimRight(text, "kmgtp")
		weight, _ := strconv.ParseFloat(number, 64) // Slurm has checked it.
		if unit := text[len(number):]; unit != "" {
			perUnit, _ := parseScaled("1"+strings.ToUpper(unit), 1)
			if weight /= perUnit; name == "mem" {
				weight *= 1 << 20
			}
		}
		if cost := weight * float64(amountOf(name)); byLargest && !strings.HasPrefix(name, "license/") {
			largest = max(largest, cost)
		} else {
			sum += cost
		}
	}
	return int(sum + largest)
}

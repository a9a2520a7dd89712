// Package billing works out the TRESBillingWeights under which a share costs its part of a GPU. It does no I/O.
//
// Slurm drops the fraction from a job's bill. So one shard must cost a whole number, and where it cannot,
// every weight of every partition is multiplied alike, which keeps their ratios.
package billing

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/slurm"
)

// maxFactor bounds the search. It is enough for weights in hundredths, on GPUs of 100 shares.
const maxFactor = 10000

// Cure is what slurm.conf lacks.
type Cure struct {
	Faults  []string          // each names a partition, and what is wrong in it
	Factor  int               // by which every weight, and so every bill, grows
	Weights map[string]string // the new TRESBillingWeights of each partition that needs one
	TRES    []string          // those that the weights name, which AccountingStorageTRES must list
}

// weight is one item of TRESBillingWeights, as in "Mem=0.25G".
type weight struct {
	name  string
	value float64
	unit  string
}

func parseWeights(list string) []weight {
	var weights []weight
	for item := range strings.SplitSeq(list, ",") {
		if name, text, found := strings.Cut(strings.TrimSpace(item), "="); found {
			number := strings.TrimRight(text, "KMGTPkmgtp")
			value, _ := strconv.ParseFloat(number, 64)
			weights = append(weights, weight{name, value, text[len(number):]})
		}
	}
	return weights
}

func formatWeights(weights []weight, factor int) string {
	var items []string
	for _, w := range weights {
		value := math.Round(w.value*float64(factor)*1e9) / 1e9
		items = append(items, w.name+"="+strconv.FormatFloat(value, 'f', -1, 64)+w.unit)
	}
	return strings.Join(items, ",")
}

// fairWeights are those of a partition's shares: for each weight on GPUs, that part of it.
func fairWeights(weights []weight, gres [][]slurm.GRESEntry) []weight {
	var fair []weight
	for _, w := range weights {
		name, gpuType, typed := strings.Cut(w.name, ":")
		if !strings.EqualFold(name, "gres/gpu") || w.value <= 0 {
			continue
		}
		for _, shared := range []string{"shard", "mps"} {
			if count := perGPU(gres, shared, gpuType); count > 0 && typed {
				fair = append(fair, weight{name: "GRES/" + shared + ":" + gpuType, value: w.value / count})
			} else if count > 0 {
				fair = append(fair, weight{name: "GRES/" + shared, value: w.value / count})
			}
		}
	}
	return fair
}

// perGPU is the fewest shares that a GPU of the type has on any of the nodes, so that no share is too cheap.
func perGPU(nodes [][]slurm.GRESEntry, shared, gpuType string) float64 {
	least := 0.0
	for _, entries := range nodes {
		counts := map[string]float64{}
		for _, entry := range entries {
			if gpuType == "" || strings.EqualFold(entry.Type, gpuType) {
				counts[entry.Name] += float64(entry.Count)
			}
		}
		if counts[shared] > 0 {
			each := counts[shared] / max(counts["gpu"], 1)
			least = min(each, cmp.Or(least, each))
		}
	}
	return least
}

// guestPrice is that of the smallest share, for a partition that bills shares and names no price for its guests.
func guestPrice(weights []weight, nodes [][]slurm.GRESEntry) (price weight, lacking bool) {
	for _, entries := range nodes {
		if slots := slurm.GuestSlots(entries); slots.Count > 0 {
			price.name = "GRES/" + slots.Name
		}
	}
	for _, w := range weights {
		switch name, _, _ := strings.Cut(w.name, ":"); {
		case strings.EqualFold(name, price.name):
			return weight{}, false
		case slurm.HasFold([]string{"gres/shard", "gres/mps"}, name):
			price.value = min(w.value, cmp.Or(price.value, w.value))
		}
	}
	return price, price.name != "" && price.value > 0
}

func isWhole(value float64) bool { return math.Abs(value-math.Round(value)) < 1e-6 }

// Check compares each partition's weights with its nodes' GRES. A weight that the site has given shares
// stays, whatever their price, if Slurm can bill it.
func Check(partitions []slurm.ConfPartition, gresOf map[string][]slurm.GRESEntry) Cure {
	cure := Cure{Factor: 1, Weights: map[string]string{}}
	weightsOf := map[string][]weight{}
	var ofShares []float64
	for _, partition := range partitions {
		var gres [][]slurm.GRESEntry
		for _, node := range partition.Nodes {
			gres = append(gres, gresOf[node])
		}
		weights := parseWeights(partition.Get("TRESBillingWeights"))
		own := len(weights)
		for _, fair := range fairWeights(weights, gres) {
			untyped, _, _ := strings.Cut(fair.name, ":")
			at := slices.IndexFunc(weights[:own], func(w weight) bool { return slurm.HasFold([]string{fair.name, untyped}, w.name) })
			if at < 0 {
				at, weights = len(weights), append(weights, fair)
				cure.Faults = append(cure.Faults, fmt.Sprintf("%s, where shares are free", partition.Name))
				cure.TRES = append(cure.TRES, "gres"+strings.TrimPrefix(fair.name, "GRES"))
				cure.Weights[partition.Name] = ""
			} else if !isWhole(weights[at].value) {
				cure.Faults = append(cure.Faults, fmt.Sprintf("%s, where Slurm rounds %s down", partition.Name, formatWeights(weights[at:at+1], 1)))
			}
			ofShares = append(ofShares, weights[at].value)
		}
		if price, lacking := guestPrice(weights, gres); lacking {
			weights, cure.Weights[partition.Name] = append(weights, price), ""
			cure.Faults = append(cure.Faults, fmt.Sprintf("%s, where guests are free", partition.Name))
		}
		weightsOf[partition.Name] = weights
	}
	cure.Factor = factorFor(ofShares)
	for name, weights := range weightsOf {
		if _, lacking := cure.Weights[name]; lacking || cure.Factor > 1 {
			if len(weights) == 0 {
				weights = []weight{{name: "CPU", value: 1}} // what Slurm bills with no weights
			}
			cure.Weights[name] = formatWeights(weights, cure.Factor)
		}
	}
	cure.Faults = slices.Compact(cure.Faults)
	slices.Sort(cure.TRES)
	cure.TRES = slices.Compact(cure.TRES)
	return cure
}

// factorFor is the least by which all the values become whole numbers.
func factorFor(values []float64) int {
	for factor := 1; factor < maxFactor; factor++ {
		if !slices.ContainsFunc(values, func(value float64) bool { return !isWhole(value * float64(factor)) }) {
			return factor
		}
	}
	return maxFactor
}

// Warning is what else must change when the factor is above 1.
func (c Cure) Warning() string {
	return fmt.Sprintf("Every bill becomes %d times as large, since Slurm bills in whole numbers. "+
		"Multiply your limits on billing by %[1]d too; recorded usage stays in the old unit.", c.Factor)
}

// GRESOf maps each node to its Gres=.
func GRESOf(nodes []slurm.ConfNode) map[string][]slurm.GRESEntry {
	gres := map[string][]slurm.GRESEntry{}
	for _, node := range nodes {
		for _, name := range node.Names {
			gres[name] = node.GRES
		}
	}
	return gres
}

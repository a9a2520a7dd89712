package slurm

import (
	"context"
	"strconv"
	"strings"
)

// ShowsSharesByGPU tells whether a node's GresUsed says how many shards of each GPU are taken.
func (v Version) ShowsSharesByGPU() bool { return !v.Before(Version{23, 11, 2}) }

// GivesGPUsOutTwice tells whether one GPU can be allocated whole and as shares at once.
func (v Version) GivesGPUsOutTwice() bool { return v.Before(Version{23, 11, 5}) }

// GPUUse is what slurmctld shows of the use of one GPU.
type GPUUse struct {
	Whole bool // a job holds all of it
	// Taken counts its shards, or its mps, that jobs hold. Older releases do not give it.
	Taken *int
	// Shared says that a share is on it. Older releases forget that when any share on it ends.
	Shared bool
}

// GPUUse reads GresUsed, for GPUs of these types in Slurm's order. Its entries are "gpu:a:2(IDX:0,3)", and
// for shares "shard:a:1(IDX:2)" or, in later releases, "shard:a:3(0/8,3/8)" with an item for each GPU of the type.
func (n Node) GPUUse(types []string) []GPUUse {
	uses := make([]GPUUse, len(types))
	for _, entry := range splitOutside(n.GRESUsed, '(', ')') {
		entry = strings.Replace(entry, ":(null):", "::", 1)
		head, where, _ := strings.Cut(strings.TrimSuffix(entry, ")"), "(")
		parts := strings.Split(head, ":")
		if parts[0] != "gpu" && !isShare(parts) {
			continue
		}
		if ranges, indexed := strings.CutPrefix(where, "IDX:"); indexed {
			indices, _ := parseNumbers(ranges) // N/A for none
			for _, i := range indices {
				if i < len(uses) && parts[0] == "gpu" {
					uses[i].Whole = true
				} else if i < len(uses) {
					uses[i].Shared = true
				}
			}
		} else if where != "" {
			addCounts(uses, types, shareType(parts), strings.Split(where, ","))
		}
	}
	return uses
}

// addCounts gives each "3/8" to the next GPU of the type. If their numbers differ, it cannot be told which is which.
func addCounts(uses []GPUUse, types []string, gpuType string, counts []string) {
	var ofType []int
	for i := range types {
		if gpuType == "" || strings.EqualFold(types[i], gpuType) {
			ofType = append(ofType, i)
		}
	}
	for i := 0; i < len(counts) && len(counts) == len(ofType); i++ {
		text, _, _ := strings.Cut(counts[i], "/")
		if taken, err := strconv.Atoi(text); err == nil {
			use := &uses[ofType[i]]
			if use.Taken != nil {
				taken += *use.Taken
			}
			use.Taken, use.Shared = &taken, taken > 0
		}
	}
}

// UsedCounts is Counts for what jobs hold. Older releases count the GPUs that have shares, and not the shares.
func (n Node) UsedCounts(gres string) map[string]int {
	return Node{GRES: strings.ReplaceAll(n.GRESUsed, ":(null):", ":")}.Counts(gres)
}

// sharesTaken reads the shards and mps that jobs hold on a node. It is nil where AccountingStorageTRES has neither.
func sharesTaken(configured, allocated string) *int {
	if !strings.Contains(configured, "gres/shard=") && !strings.Contains(configured, "gres/mps=") {
		return nil
	}
	held, _ := ParseTRES(allocated)
	return new(held.Shards + held.MPS)
}

// CountGPUNodes counts the cluster's nodes that have GPUs.
func (c Client) CountGPUNodes(ctx context.Context) (int, error) {
	text, err := c.run(ctx, "sinfo", "--local", "--noheader", "--all", "--Node", "--format=%N %G")
	names := map[string]bool{} // A node comes once for each of its partitions.
	for line := range strings.Lines(text) {
		if name, gres, _ := strings.Cut(strings.TrimSpace(line), " "); len(Node{GRES: gres}.Counts("gpu")) > 0 {
			names[name] = true
		}
	}
	return len(names), err
}

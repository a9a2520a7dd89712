package slurm

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// rangesInACall keeps a list of tasks well under the kernel's limit for an argument.
const rangesInACall = 4000

// Batch is pending tasks of one array that have never started, and that Slurm keeps in one record. A change
// of GRES that covers several records reaches only the first, and Slurm calls that a success.
type Batch struct {
	Queued          // the first of them
	IDs    []string // as scontrol takes them; more than one only if there are very many
	Tasks  int
	first  int
}

// Unstarted lists an array's pending tasks, in their order. It leaves out those that were requeued, or may not be.
func (c Client) Unstarted(ctx context.Context, array string) ([]Batch, error) {
	rows, err := c.listQueue(ctx, "--array", "--states=PENDING", "--jobs="+array)
	if err != nil {
		return nil, err
	}
	// Without --array, squeue folds the tasks that have records of their own into the array's row.
	fixed := map[string]bool{}
	err = c.eachRow(ctx, []string{"JobID", "Requeue"}, []string{"--array", "--states=PENDING", "--jobs=" + array}, func(row fields) error {
		fixed[strings.TrimSpace(row["JobID"])] = strings.TrimSpace(row["Requeue"]) == "0"
		return nil
	})
	return batchesOf(array, slices.DeleteFunc(rows, func(row Queued) bool { return fixed[fmt.Sprint(row.JobID)] })), err
}

func batchesOf(array string, rows []Queued) (batches []Batch) {
	var tasks [][]int
	places := map[uint32]int{}
	for _, row := range rows {
		number, isOurs := strings.CutPrefix(row.DisplayID, array+"_")
		task, err := strconv.Atoi(number)
		if !isOurs || err != nil || row.Restart > 0 {
			continue
		}
		at, known := places[row.JobID]
		if !known {
			at, batches, tasks = len(batches), append(batches, Batch{Queued: row}), append(tasks, nil)
			places[row.JobID] = at
		}
		tasks[at] = append(tasks[at], task)
	}
	for i := range batches {
		batches[i].Tasks = len(tasks[i])
		for ranges := range slices.Chunk(rangesOf(tasks[i]), rangesInACall) {
			batches[i].IDs = append(batches[i].IDs, array+"_["+strings.Join(ranges, ",")+"]")
		}
		batches[i].first = tasks[i][0]
	}
	slices.SortFunc(batches, func(a, b Batch) int { return a.first - b.first })
	return batches
}

// rangesOf turns 1, 2, 3, 7 into 1-3 and 7. Slurm changes all of an array's waiting tasks in one record, if a list covers them.
func rangesOf(tasks []int) (ranges []string) {
	slices.Sort(tasks)
	for first := 0; first < len(tasks); {
		last := first
		for last+1 < len(tasks) && tasks[last+1] == tasks[last]+1 {
			last++
		}
		ranges = append(ranges, fmt.Sprintf("%d-%d", tasks[first], tasks[last]))
		first = last + 1
	}
	return ranges
}

// Resized is the change that gives the tasks another count.
func (b Batch) Resized(count int) string { return Job{Request: b.Request}.Resized(count) }

var trialWords = regexp.MustCompile(`(\[cotenant-work: [^\]]*?)( trial=\d+ trial_mib=\d+)?\]`)

// OnTrial is the change that records the count that a dry run would give the tasks, and its memory.
func (b Batch) OnTrial(count int, memory uint64) string {
	return "AdminComment=" + trialWords.ReplaceAllString(b.AdminComment, fmt.Sprintf("${1} trial=%d trial_mib=%d]", count, memory>>20))
}

package slurm

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// An array can have millions of pending tasks, of which only the first can start soon.
const (
	tasksOfAnArray = 1000
	// Once manyTasks are listed, each further array gives fewTasks.
	manyTasks, fewTasks = 20000, 8
	// steeredOfAnArray is how many of an array's pending tasks can be steered at a time.
	steeredOfAnArray = 200
	// idsInACall keeps a list of ids well under the kernel's limit of 128 KiB for an argument.
	idsInACall = 6000
)

// firstTasks gives up to most display ids from "41_[1-9:2,20%4]". It is nil for the id of one job.
func firstTasks(displayID string, most int) (ids []string) {
	array, ranges, ok := strings.Cut(displayID, "_[")
	if !ok {
		return nil
	}
	ranges, _, _ = strings.Cut(strings.TrimSuffix(ranges, "]"), "%")
	for item := range strings.SplitSeq(ranges, ",") {
		first, last, step := -1, -1, 1
		_, _ = fmt.Sscanf(item, "%d-%d:%d", &first, &last, &step) // The later parts are optional.
		for task := first; task >= 0 && task <= max(first, last); task += max(step, 1) {
			if len(ids) == most {
				return ids
			}
			ids = append(ids, array+"_"+strconv.Itoa(task))
		}
	}
	return ids
}

// expandArrays turns squeue's one row for an array's pending tasks into a row for each of the first.
// That row hides the tasks that were changed one by one, so those that may have been steered are read again.
func (c Client) expandArrays(ctx context.Context, rows []Queued) ([]Queued, error) {
	isSteered := func(row Queued) bool { return !row.Marks.HeldUntil.IsZero() && strings.Contains(row.DisplayID, "[") }
	steered := len(slices.DeleteFunc(slices.Clone(rows), func(row Queued) bool { return !isSteered(row) }))
	var jobs []Queued
	var again []string
	for _, row := range rows {
		most := tasksOfAnArray
		if len(jobs) >= manyTasks {
			most = fewTasks
		}
		ids := firstTasks(row.DisplayID, most)
		if ids == nil {
			jobs = append(jobs, row)
		}
		if isSteered(row) {
			first := min(len(ids), steeredOfAnArray, max(idsInACall/steered, 1))
			again, ids = append(again, ids[:first]...), ids[first:]
			row.Marks.HeldUntil, row.Marks.Mode = Marks{}.HeldUntil, ""
		}
		for _, id := range ids {
			row.DisplayID = id
			jobs = append(jobs, row)
		}
	}
	for ids := range slices.Chunk(again, idsInACall) {
		tasks, err := c.listQueue(ctx, "--array", "--jobs="+strings.Join(ids, ","))
		if err != nil {
			return nil, err
		}
		jobs = append(tasks, jobs...)
	}
	return jobs, nil
}

// ExclusionsOf gives the ExcNodeList of those of the jobs that are pending, by display id. squeue
// shows that only in the one of its two formats that lacks AdminComment.
func (c Client) ExclusionsOf(ctx context.Context, jobs []Queued) (map[string]string, error) {
	// Tasks that have not been split off share their array's id and record, so the last speaks for all.
	speaker := map[uint32]string{}
	for _, job := range jobs {
		speaker[job.JobID] = job.DisplayID
	}
	lists := map[string]string{}
	for ids := range slices.Chunk(slices.Sorted(maps.Values(speaker)), idsInACall) {
		if err := c.readExclusions(ctx, lists, "--jobs="+strings.Join(ids, ",")); err != nil && !isNoJob(err) {
			return nil, err
		}
	}
	for _, job := range jobs {
		if list, pending := lists[speaker[job.JobID]]; pending {
			lists[job.DisplayID] = list
		}
	}
	return lists, nil
}

// Exclusions is ExclusionsOf for every pending job.
//
// Deprecated: it lists each task of every array. Use ExclusionsOf.
func (c Client) Exclusions(ctx context.Context) (map[string]string, error) {
	lists := map[string]string{}
	return lists, c.readExclusions(ctx, lists)
}

func (c Client) readExclusions(ctx context.Context, into map[string]string, filter ...string) error {
	delimiter := "~" + rand.Text()[:12]
	text, err := c.run(ctx, "squeue", append(filter, "--local", "--noheader", "--all", "--array", "--states=PENDING", "--format=%i"+delimiter+"%x"+delimiter)...)
	for pair := range slices.Chunk(strings.Split(text, delimiter), 2) {
		if len(pair) == 2 {
			into[strings.TrimSpace(pair[0])] = pair[1]
		}
	}
	return err
}

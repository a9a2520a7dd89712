package slurm

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestPendingTasksAreChangedRecordByRecordUnlessTheyHaveRun(t *testing.T) {
	var ids []string
	for _, batch := range batchesOf("5", []Queued{
		{JobID: 5, DisplayID: "5_9"}, {JobID: 5, DisplayID: "5_6"}, {JobID: 5, DisplayID: "5_7"},
		{JobID: 6, DisplayID: "5_1", Restart: 1}, {JobID: 7, DisplayID: "5_2"}, {JobID: 55, DisplayID: "55_1"},
	}) {
		ids = append(ids, batch.IDs...)
	}
	if want := []string{"5_[2-2]", "5_[6-7,9-9]"}; !slices.Equal(ids, want) {
		t.Errorf("got %v, want %v", ids, want)
	}
}

func TestOnlyAReservationThatIsAheadOnItsNodeBoundsAJob(t *testing.T) {
	at := func(hour int) time.Time { return time.Date(2030, 1, 1, hour, 0, 0, 0, time.UTC) }
	reservations := []Reservation{
		{"past", "n[1-2]", at(1), at(2)}, {"elsewhere", "n3", at(4), at(9)}, {"licences", "", at(4), at(9)}, {"disks", "n[1-2]", at(5), at(9)},
	}
	job := Job{Deadline: reservations[0].End.Add(time.Hour)}
	job.Nodes = []string{"n2"}
	if latest, _ := job.LatestEnd(reservations); !latest.Equal(reservations[3].Start) {
		t.Errorf("a job outside must end by %v", latest)
	}
	job.Reservation = "disks"
	if latest, _ := job.LatestEnd(reservations); !latest.Equal(reservations[3].End) {
		t.Errorf("a job inside must end by %v", latest)
	}
}

func FuzzWorkMark(f *testing.F) {
	f.Add("id=abc of=8 most=-1 least=0.5")
	f.Fuzz(func(t *testing.T, text string) {
		if work := parseWork(text); work.PerGPU < 0 || work.Most < 0 || len(work.ID) > 32 {
			t.Errorf("%+v", work)
		}
	})
}

func TestAYearIsNoTimeLimit(t *testing.T) {
	if year, hour := (Job{Limit: parseLimit("365-00:00:00")}).Sizing(), (Job{Limit: time.Hour}).Sizing(); year.AskedSeconds != 0 || hour.AskedSeconds != 3600 {
		t.Errorf("%+v and %+v", year, hour)
	}
}

func TestALargerShareTakesNothingThatWasRaisedByHand(t *testing.T) {
	job := Job{Request: "gres/shard:1", AskedCPUs: 1, MemoryMiB: 64000, GPUs: []Holding{{GRES: "shard", Count: 1}}}
	job.Marks.Work = MarkedWork{PerGPU: 8, CPUs: 8, HostMiB: 32000}
	if changes := strings.Join(job.Enlarged(4), " "); strings.Contains(changes, "MinMemoryNode") || !strings.Contains(changes, "CPUsPerTask=4") {
		t.Error(changes)
	}
}

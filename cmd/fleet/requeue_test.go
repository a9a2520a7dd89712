package fleet

import (
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

func TestARunRequeuedAtOnceIsNotCountedWithTheNext(t *testing.T) {
	at := func(second int64) time.Time { return time.Unix(1_700_000_000+second, 0) }
	runs := make([]share.Run, 2)
	runs[0].Key, runs[1].Key = share.Key{JobID: 4, Start: at(0)}, share.Key{JobID: 4, Restart: 1, Start: at(2)}
	record := slurm.Record{JobID: 4, Submit: at(0), Start: at(2), End: at(3)}
	if own, _ := newPairer(nil, false).splitOwnRuns(&record, runs); len(own) != 1 || own[0].Restart != 1 {
		t.Errorf("%+v", own)
	}
}

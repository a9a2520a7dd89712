package advice

import (
	"testing"

	"cotenant/agent/share"
)

func TestAStarvedJobGetsCoresAndKeepsRoomToUseThem(t *testing.T) {
	run := steady(4, 0.12, 3)
	run.Usage.CPUNeed = &share.CPUNeed{Cores: 6, OwnCores: 2, Threads: 2, Starved: true, AtLeast: true}
	if got := Next(run); withoutTime(got) != "--gres=shard:4 --cpus-per-task=12" || !got.Changed {
		t.Errorf("%+v", got)
	}
}

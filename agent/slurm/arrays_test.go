package slurm

import (
	"strings"
	"testing"
)

func TestFirstTasks(t *testing.T) {
	for id, want := range map[string]string{
		"41": "", "41_3": "", "41+1": "", "41_[]": "", "41_[x]": "",
		"41_[0-2]":           "41_0 41_1 41_2",
		"41_[1-5:2,20%4]":    "41_1 41_3 41_5 41_20",
		"41_[7,9-4000000%1]": "41_7 41_9 41_10 41_11 41_12",
	} {
		if got := strings.Join(firstTasks(id, 5), " "); got != want {
			t.Errorf("%s: %s", id, got)
		}
	}
}

package waitroom

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"reflect"
	"slices"
	"testing"

	logtest "github.com/sirupsen/logrus/hooks/test"

	"cotenant/agent/config"
	"cotenant/agent/internal/roster"
)

type oneState []byte

func (s *oneState) LoadState(context.Context, string) ([]byte, error) { return *s, nil }

func (s *oneState) SaveState(_ context.Context, _ string, value []byte) error {
	*s = value
	return nil
}

func TestReleasedWaitersSurviveBesideDamagedOnes(t *testing.T) {
	released, err := os.ReadFile("../../../sandbox/internal/released/testdata/e25cf44/waiters.json")
	if err != nil {
		t.Fatal(err)
	}
	for _, damaged := range []string{"", "null,", `{"job_id":"x"},`, `{"job_id":3},7,`} {
		log, logged := logtest.NewNullLogger()
		state := oneState(slices.Concat([]byte("["+damaged), bytes.TrimPrefix(released, []byte("["))))
		room := New(t.Context(), roster.New("test", "", nil, config.Defaults(), log), nil, &state)
		room.returns.drop(t.Context(), 0)

		var got, want any
		if json.Unmarshal(state, &got) != nil || json.Unmarshal(released, &want) != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("beside %q, the waiters are stored again as %s", damaged, state)
		}
		if complained := logged.LastEntry() != nil; complained != (damaged != "") {
			t.Errorf("beside %q, the log has %v", damaged, logged.LastEntry())
		}
	}
}

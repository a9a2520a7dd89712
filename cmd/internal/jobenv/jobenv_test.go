package jobenv

import (
	"strings"
	"testing"

	"cotenant/agent/share"
)

func TestEnvGivesALoginWhatATaskGets(t *testing.T) {
	t.Setenv("LD_PRELOAD", "own.so")
	t.Setenv("COTENANT_VARIABLES", "LIMIT EARLIER")
	t.Setenv("KEPT", "the user's")
	var out strings.Builder
	write(&out, share.Grant{
		Device: "GPU-1", Preload: "ours.so", Env: map[string]string{"LIMIT": "5"}, Defaults: map[string]string{"KEPT": "ours", "MOUNT": "/run"},
	})
	const want = `export COTENANT_DEFAULT_MOUNT='/run'
export COTENANT_PRELOAD='ours.so'
export COTENANT_VARIABLES='EARLIER LIMIT MOUNT'
export CUDA_VISIBLE_DEVICES='GPU-1'
export LD_PRELOAD='own.so:ours.so'
export LIMIT='5'
export MOUNT='/run'
`
	if out.String() != want {
		t.Errorf("got\n%s", &out)
	}
}

func TestTheLibraryGoesLastButAheadOfWhatItWraps(t *testing.T) {
	for list, want := range map[string]string{
		"":                               "/ours.so",
		" a.so::/ours.so b.so /ours.so":  "a.so:b.so:/ours.so",
		"/ours.so.old":                   "/ours.so.old:/ours.so",
		"a.so:/lib/libcuda.so.1:libc.so": "a.so:/ours.so:/lib/libcuda.so.1:libc.so",
		"libnvidia-ml.so.1:/ours.so":     "/ours.so:libnvidia-ml.so.1",
		"libcudart.so:/libc.so/a.so":     "libcudart.so:/libc.so/a.so:/ours.so",
	} {
		if got := arrangePreload(list, "/ours.so"); got != want {
			t.Errorf("%q gives %q, want %q", list, got, want)
		}
	}
}

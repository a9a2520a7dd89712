package slurm

import (
	"reflect"
	"testing"
)

func TestHostLimits(t *testing.T) {
	got := parseHostLimits(
		"normal||||||\nsmall|cpu=1|mem=1.50G|cpu=8,gres/gpumem=2G|cpu=100|cpu=4,mem=2T|\ngpus|gres/gpu:a100=1|||||\n",
		"lab||class||cpu=6|\nlab|ann|normal||cpu=6|\nlab|ann|class,long|cpu=2||mem=500M\n")
	want := HostLimits{
		QOS:          map[string]HostLimit{"normal": {}, "small": {CPUs: 4, MiB: 2 << 20, NodeMiB: 1536}, "gpus": {NeedsGPU: true}},
		Associations: map[string]HostLimit{"lab": {CPUs: 6, OnlyQOS: "class"}, "lab/ann": {CPUs: 6, MiB: 500, NodeCPUs: 2}},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

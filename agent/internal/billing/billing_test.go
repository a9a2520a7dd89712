package billing

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"cotenant/agent/slurm"
)

func TestCures(t *testing.T) {
	const nodes = "NodeName=a Gres=gpu:a:2,shard:a:16\nNodeName=b Gres=gpu:b:1,shard:b:4\nNodeName=m Gres=gpu:1,mps:100\nNodeName=w Gres=gpu:1\n"
	for partitions, want := range map[string]string{
		"p Nodes=a": "x1 map[]",
		"p Nodes=w TRESBillingWeights=GRES/gpu=3":                           "x1 map[]",
		"p Nodes=a TRESBillingWeights=CPU=1,GRES/gpu=0":                     "x1 map[]",
		"p Nodes=a TRESBillingWeights=GRES/gpu=16,gres/shard=1":             "x1 map[]",
		"p Nodes=a TRESBillingWeights=GRES/gpu=16\nPartitionName=q Nodes=w": "x1 map[p:GRES/gpu=16,GRES/shard=2]",
		"p Nodes=a,b TRESBillingWeights=GRES/gpu=16":                        "x1 map[p:GRES/gpu=16,GRES/shard=4]",
		"p Nodes=a,b TRESBillingWeights=GRES/gpu:a=16,GRES/gpu:b=4":         "x1 map[p:GRES/gpu:a=16,GRES/gpu:b=4,GRES/shard:a=2,GRES/shard:b=1]",
		"p Nodes=a TRESBillingWeights=GRES/gpu=4,GRES/shard=0.5":            "x2 map[p:GRES/gpu=8,GRES/shard=1]",
		"p Nodes=m TRESBillingWeights=GRES/gpu=10":                          "x10 map[p:GRES/gpu=100,GRES/mps=1]",
		"p Nodes=a TRESBillingWeights=Mem=0.1G,GRES/gpu=3\nPartitionName=q": "x8 map[p:Mem=0.8G,GRES/gpu=24,GRES/shard=3 q:CPU=8]",
		"DEFAULT TRESBillingWeights=GRES/gpu=1.5\nPartitionName=q Nodes=b":  "x8 map[q:GRES/gpu=12,GRES/shard=3]",
	} {
		path := filepath.Join(t.TempDir(), "slurm.conf")
		if err := os.WriteFile(path, []byte(nodes+"PartitionName="+partitions+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		conf, err := slurm.ReadConf(path)
		if err != nil {
			t.Fatal(err)
		}
		cure := Check(conf.Partitions, GRESOf(conf.Nodes))
		if got := fmt.Sprintf("x%d %v", cure.Factor, cure.Weights); got != want || (len(cure.Faults) > 0) != (len(cure.Weights) > 0) {
			t.Errorf("%s\n got %s, %v\nwant %s", partitions, got, cure.Faults, want)
		}
	}
}

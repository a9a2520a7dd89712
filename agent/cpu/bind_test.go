package cpu

import (
	"testing"

	"k8s.io/utils/cpuset"
)

func parse(t *testing.T, list string) cpuset.CPUSet {
	t.Helper()
	set, err := cpuset.Parse(list)
	must(t, err)
	return set
}

// Slurm numbers threads in CPU_IDs, even where it counts each core as one CPU.
func TestCoresThatCountAsCPUs(t *testing.T) {
	topology := Topology{{Threads: cpuset.New(0, 4)}, {Threads: cpuset.New(1, 5)}, {Threads: cpuset.New(2, 6)}}
	got := topology.Choose(Want{Allocated: []int{2, 3, 4, 5}, SlurmThreads: 2, CoresAreCPUs: true, Cores: 1, AskedCPUs: 2})
	if got.Count != 2 || !got.CPUs.Equals(cpuset.New(1, 2, 5, 6)) {
		t.Errorf("%+v", got)
	}
}

func TestChoose(t *testing.T) {
	topologies := map[string]Topology{}
	for _, c := range []struct {
		name, machine, near, allocated string
		threads, cores, asked          int
		want                           string
		count                          int
		far                            bool
	}{
		// Four quarters of a GPU that is attached to cores 48 to 63, a part of the second socket.
		{"a quarter on the GPU's cores", "two sockets with SMT", "48-63,112-127", "96-111", 2, 8, 1, "48-55,112-119", 16, false},
		{"a quarter on the GPU's socket", "two sockets with SMT", "48-63,112-127", "64-79", 2, 8, 1, "32-39,96-103", 16, false},
		{"a quarter on both sockets", "two sockets with SMT", "48-63,112-127", "56-63,112-119", 2, 8, 1, "28-31,56-59,92-95,120-123", 16, false},
		{"a quarter given only far cores", "two sockets with SMT", "48-63,112-127", "0-15", 2, 8, 1, "0-7,64-71", 16, true},

		{"a whole node is narrowed", "four NUMA nodes each", "28-31,60-63", "0-63", 2, 2, 1, "28-29,60-61", 4, false},
		{"the GPU's socket comes next", "four NUMA nodes each", "28-31,60-63", "0-63", 2, 6, 1, "16-17,28-31,48-49,60-63", 12, false},
		{"a larger request is kept", "two sockets", "4-7", "0-7", 1, 1, 5, "0,4-7", 5, false},
		{"Slurm's ids are not the kernel's", "sockets take turns", "1,3,5,7", "8-11", 2, 2, 1, "1,3,9,11", 4, false},
		{"Slurm counts cores as CPUs", "sockets take turns", "", "1", 1, 1, 1, "2,10", 1, false},
		{"four threads stay together", "adjacent threads", "", "4-11", 4, 1, 1, "4-7", 4, false},
		{"declared CPUs fold onto real ones", "two sockets", "", "8-9", 1, 2, 1, "0-1", 2, false},
	} {
		if topologies[c.machine] == nil {
			topologies[c.machine] = read(t, machines[c.machine].write(t))
		}
		got := topologies[c.machine].Choose(Want{
			Allocated: parse(t, c.allocated).List(), SlurmThreads: c.threads, Cores: c.cores, AskedCPUs: c.asked, Near: parse(t, c.near),
		})
		if got.CPUs.String() != c.want || got.Count != c.count || got.Far != c.far {
			t.Errorf("%s: got CPUs %s, count %d, far %v; want %s, %d, %v", c.name, got.CPUs, got.Count, got.Far, c.want, c.count, c.far)
		}
	}
}

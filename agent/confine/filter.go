package confine

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

const (
	programName = "cotenant_mig"
	// maxDepth bounds how deep a job's cgroup lies. A cgroup namespace hides the true depth.
	maxDepth      = 16
	ownerRegister = asm.R6
)

// ancestorCgroupID is open to device filters from Linux 6.1 on. Tests put one here that never is.
var ancestorCgroupID = asm.FnGetCurrentAncestorCgroupId

// Probe loads the filter that cgroup v2 needs, and attaches it to nothing. byUser is what Confiner.ByUser
// would say. cgroupRoot is as in Config.
func Probe(cgroupRoot string) (byUser bool, err error) {
	if isV1(cmp.Or(cgroupRoot, defaultCgroupRoot)) {
		return false, nil
	}
	load := func(byUser bool) error {
		program, err := ebpf.NewProgram(filterSpec(1, []int{1}, map[int]uint64{1: 1}, byUser))
		if err != nil {
			return fmt.Errorf("load a device filter: %w", err)
		}
		return program.Close()
	}
	if err := load(false); !errors.Is(err, unix.EINVAL) {
		return false, err
	}
	return true, load(true)
}

// filterSpec refuses the guarded minors, except each allowed one to its owner: a cgroup's id, or a user's.
func filterSpec(major int, guarded []int, allowed map[int]uint64, byUser bool) *ebpf.ProgramSpec {
	const (
		typeOffset, majorOffset, minorOffset = 0, 4, 8 // in struct bpf_cgroup_dev_ctx
		minorRegister                        = asm.R2
	)
	program := asm.Instructions{
		asm.LoadMem(asm.R2, asm.R1, typeOffset, asm.Word),
		asm.And.Imm(asm.R2, 0xffff),
		asm.JNE.Imm(asm.R2, unix.BPF_DEVCG_DEV_CHAR, "allow"),
		asm.LoadMem(asm.R2, asm.R1, majorOffset, asm.Word),
		asm.JNE.Imm(asm.R2, int32(major), "allow"),
		asm.LoadMem(minorRegister, asm.R1, minorOffset, asm.Word),
	}
	for _, minor := range slices.Sorted(maps.Keys(allowed)) {
		program = append(program,
			asm.LoadImm(ownerRegister, int64(allowed[minor]), asm.DWord),
			asm.JEq.Imm(minorRegister, int32(minor), "granted"))
	}
	for _, run := range runs(guarded) {
		program = append(program,
			asm.JLT.Imm(minorRegister, int32(run[0]), "allow"),
			asm.JLE.Imm(minorRegister, int32(run[1]), "deny"))
	}
	program = append(program, asm.Mov.Imm(asm.R0, 1).WithSymbol("allow"), asm.Return())
	if len(allowed) > 0 { // the verifier refuses code that cannot be reached
		test := inOwnersCgroup()
		if byUser {
			test = runByOwner()
		}
		test[0] = test[0].WithSymbol("granted")
		program = append(program, test...)
		program = append(program, asm.Ja.Label("deny"), asm.Mov.Imm(asm.R0, 1).WithSymbol("owner"), asm.Return())
	}
	program = append(program, asm.Mov.Imm(asm.R0, 0).WithSymbol("deny"), asm.Return())
	return &ebpf.ProgramSpec{Name: programName, Type: ebpf.CGroupDevice, Instructions: program}
}

func inOwnersCgroup() (test asm.Instructions) {
	for level := int32(1); level <= maxDepth; level++ {
		test = append(test, asm.Mov.Imm(asm.R1, level), ancestorCgroupID.Call(), asm.JEq.Reg(asm.R0, ownerRegister, "owner"))
	}
	return test
}

// runByOwner serves older kernels. They tell only a task's own cgroup, and a job makes new ones as it runs.
func runByOwner() asm.Instructions {
	return asm.Instructions{
		asm.FnGetCurrentUidGid.Call(),
		asm.Mov.Reg32(asm.R0, asm.R0), // drops the group, which is the upper half
		asm.JEq.Reg(asm.R0, ownerRegister, "owner"),
	}
}

// runs gives the first and last of each run of consecutive numbers.
func runs(sorted []int) [][2]int {
	var runs [][2]int
	for _, n := range sorted {
		if last := len(runs) - 1; last >= 0 && runs[last][1] == n-1 {
			runs[last][1] = n
		} else {
			runs = append(runs, [2]int{n, n})
		}
	}
	return runs
}

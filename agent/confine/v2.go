package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// On cgroup v2 a program on or below a job's cgroup would replace Slurm's. Ours goes on the scope
// above all jobs, where BPF_F_ALLOW_MULTI makes it run as well as Slurm's. It has the grants built
// in and is replaced when they change, so nothing needs pinning.

const scopeSuffix = "slurmstepd.scope"

func (c *Confiner) attachV2(jobID uint32, membership string) error {
	parts := cgroupPath(membership, "")
	scope := slices.IndexFunc(parts, func(part string) bool { return strings.HasSuffix(part, scopeSuffix) })
	// The job's cgroup is known by its place, since Slurm 26.05 no longer names it by the job id.
	if scope < 0 || len(parts) < scope+3 || !strings.HasPrefix(parts[scope+2], "step_") {
		return fmt.Errorf("job %d is not in a step's cgroup under %s: set ProctrackType=proctrack/cgroup", jobID, scopeSuffix)
	}
	j := c.jobs[jobID]
	j.cgroup = filepath.Join(c.config.CgroupRoot, filepath.Join(parts[:scope+2]...))
	c.scope = filepath.Dir(j.cgroup)
	if err := c.saveJob(jobID, j); err != nil {
		return err
	}
	return c.enforceV2()
}

func (c *Confiner) enforceV2() error {
	scopes := c.slurmCgroups("*/"+c.config.NodeName+"_"+scopeSuffix, "*/"+scopeSuffix)
	if c.scope != "" {
		scopes = append(scopes, c.scope)
	}
	allowed := map[int]uint64{}
	for _, j := range c.jobs {
		var cgroup unix.Stat_t
		hasStep := unix.Stat(j.cgroup, &cgroup) == nil
		if hasStep {
			scopes = append(scopes, filepath.Dir(j.cgroup))
		}
		for _, minor := range j.minors {
			if c.byUser {
				allowed[minor] = uint64(j.uid)
			} else if hasStep {
				allowed[minor] = cgroup.Ino // a cgroup's id is its inode number
			}
		}
	}
	spec := filterSpec(c.caps.major, c.guarded, allowed, c.byUser)
	slices.Sort(scopes)
	var failures []error
	for _, scope := range slices.Compact(scopes) {
		if err := install(scope, spec); err != nil {
			failures = append(failures, fmt.Errorf("put a device filter on %s: %w", scope, err))
		}
	}
	return errors.Join(failures...)
}

// install attaches the new program before it detaches the old, so that the scope is never open.
// It uses the older attach call, whose programs stay when the process ends.
func install(scope string, spec *ebpf.ProgramSpec) error {
	dir, err := os.Open(scope)
	if err != nil {
		return ignoreMissing(err)
	}
	defer dir.Close()
	target := int(dir.Fd())
	old, err := ourPrograms(target)
	for _, program := range old {
		defer program.Close()
	}
	if err != nil {
		return err
	}
	if len(old) == 1 && isLoadedFrom(old[0], spec) {
		return nil
	}
	program, err := ebpf.NewProgram(spec)
	if err != nil {
		return fmt.Errorf("load it (this needs root): %w", err)
	}
	defer program.Close()
	err = link.RawAttachProgram(link.RawAttachProgramOptions{Target: target, Program: program, Attach: ebpf.AttachCGroupDevice, Flags: unix.BPF_F_ALLOW_MULTI})
	if err != nil {
		return err
	}
	for _, program := range old {
		err = errors.Join(err, link.RawDetachProgram(link.RawDetachProgramOptions{Target: target, Program: program, Attach: ebpf.AttachCGroupDevice}))
	}
	return err
}

func isLoadedFrom(program *ebpf.Program, spec *ebpf.ProgramSpec) bool {
	info, err := program.Info()
	return err == nil && spec.Compatible(info) == nil
}

// ourPrograms opens the programs that we attached to a cgroup. The caller closes them.
func ourPrograms(cgroup int) ([]*ebpf.Program, error) {
	attached, err := link.QueryPrograms(link.QueryOptions{Target: cgroup, Attach: ebpf.AttachCGroupDevice})
	if err != nil {
		return nil, err
	}
	var ours []*ebpf.Program
	for _, entry := range attached.Programs {
		program, err := ebpf.NewProgramFromID(entry.ID)
		if err != nil {
			return ours, err
		}
		if info, err := program.Info(); err == nil && info.Name == programName {
			ours = append(ours, program)
		} else {
			program.Close()
		}
	}
	return ours, nil
}

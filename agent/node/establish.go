package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/utils/cpuset"

	"cotenant/agent/config"
	"cotenant/agent/meter"
	"cotenant/agent/share"
)

const interposerName = "libcotenant_interposer.so"

// establish puts a tenant's limits in force, records it, and writes its grant. After an error or a
// restart it can be called again. The caller holds the job's lock.
func (n *Node) establish(ctx context.Context, t *tenant) error {
	n.mu.Lock()
	ready, refused := t.ready, t.refusal
	n.mu.Unlock()
	if ready {
		return nil
	}
	if err := t.dir.Create(); err != nil {
		return err
	}
	grant := share.Grant{Refusal: refused}
	if refused == "" {
		var err error
		if grant, err = n.enforce(ctx, t); err != nil {
			return err
		}
	}
	t.saved = true
	n.save(ctx, t)
	// Without a grant the plugin leaves a job alone, and does not even ask us.
	if grant.Mode != share.Whole || grant.Preload != "" {
		if err := t.dir.WriteGrant(grant); err != nil {
			return err
		}
	}
	t.grant = grant
	n.startObserving(t)
	defer n.dropWaiter(ctx, t.id)
	n.mu.Lock()
	defer n.mu.Unlock()
	t.ready = true
	first := t.run.Allocations[0]
	t.log.WithField("gpu", first.GPUUUID).Infof("admitted with %s:%d in mode %s", first.GRES, first.Count, first.Mode)
	return nil
}

func (n *Node) enforce(ctx context.Context, t *tenant) (share.Grant, error) {
	c, run := t.seats[0].card, n.snapshot(t)
	first, cfg := run.Allocations[0], n.settingsFor(c)
	grant := share.Grant{Mode: first.Mode, Env: map[string]string{}}
	if first.Mode == share.Observed || first.Mode == share.Unenforced {
		if earlier, ok := t.dir.ReadGrant(); ok {
			grant.Warning = earlier.Warning
		}
		return grant, nil
	}
	if slices.ContainsFunc(run.Allocations, func(a share.Allocation) bool { return a.Mode == share.MIG }) {
		devices, err := n.acquireInstances(t)
		if err != nil {
			return grant, err
		}
		grant.Mode, grant.Device = share.MIG, strings.Join(devices, ",")
		grant.InstanceFiles = n.confinement.instanceFiles(t.id)
	}
	if first.Mode == share.MPS {
		env, err := n.joinMPS(ctx, t)
		if err != nil && (t.resumed || ctx.Err() != nil) {
			return grant, err
		}
		if err != nil {
			grant.Mode, grant.Warning = share.Timeslice, n.doWithoutMPS(t, err)
		}
		maps.Copy(grant.Env, env)
	}
	if first.GRES != "gpu" {
		n.confineShare(&grant, c, first, cfg)
	}
	n.preload(&grant, t, cfg)
	offerToApptainer(&grant)
	return grant, nil
}

// doWithoutMPS moves a job whose MPS daemon is missing or hangs to time slices, and returns what to tell it.
func (n *Node) doWithoutMPS(t *tenant, cause error) string {
	t.log.WithError(cause).Error("MPS cannot be set up")
	warning := fmt.Sprintf("MPS cannot be set up on this node (%v), so the job runs in time slices.", cause)
	n.mu.Lock()
	defer n.mu.Unlock()
	a := &t.run.Allocations[0]
	a.Mode, a.Reason, a.ThreadPercent = share.Timeslice, "MPS could not be set up", nil
	a.Cap, a.ComputeLimit = share.Elastic, cmp.Or(t.run.Request.Limit, 1)
	t.noteLocked(share.NoteMode, warning)
	return warning
}

// offerToApptainer has Apptainer mount what the job's limits need. Its users set APPTAINER_BIND, and
// seldom this variable.
func offerToApptainer(grant *share.Grant) {
	var mounts []string
	for _, path := range []string{grant.Preload, grant.Env["COTENANT_METER"], grant.Env["CUDA_MPS_PIPE_DIRECTORY"]} {
		if path != "" {
			mounts = append(mounts, fmt.Sprintf("type=bind,src=%s,dst=%[1]s", path))
		}
	}
	if len(mounts) > 0 {
		grant.Defaults = map[string]string{"APPTAINER_MOUNT": strings.Join(mounts, "\n")}
	}
}

// confineShare names the job's device and cores.
func (n *Node) confineShare(grant *share.Grant, c *card, allocation share.Allocation, cfg config.Config) {
	grant.Device = cmp.Or(grant.Device, c.UUID)
	// A number is safe only where nothing else is visible: no other GPU, and no other MIG instance.
	grant.Numbered = len(n.cards) == len(n.Driver.Devices()) && (!c.MIG || len(n.cards) > 1 && n.confinement.inForce())
	for _, other := range n.cards {
		if other != c {
			grant.OtherDevices = append(grant.OtherDevices, other.gres.File)
		}
	}
	if cpus, err := cpuset.Parse(allocation.CPUList); err == nil && cfg.CPU.Bind {
		grant.CPUs = cpus.List()
	}
}

func wantsInterposer(cfg config.Config, run share.Run, mode share.Mode) bool {
	settings := cfg.Interposer
	switch {
	case cfg.ObserveOnly, !settings.Enabled, slices.Contains(settings.OffPartitions, run.Partition):
		return false
	case run.Request.NoInterposer && settings.JobMayDisable:
		return false
	case run.Allocations[0].GRES == "gpu":
		return settings.WholeGPUs
	default:
		return mode != share.MIG || settings.MIG
	}
}

// preload gives the job the interposer, or says what is not in force without it.
func (n *Node) preload(grant *share.Grant, t *tenant, cfg config.Config) {
	run := n.snapshot(t)
	first := run.Allocations[0]
	cause := errors.New("it is turned off")
	if wantsInterposer(cfg, run, first.Mode) {
		if cause = n.openMeter(grant, t, cfg); cause == nil {
			if run.Request.NoInterposer {
				n.note(t, share.NoteMode, "this site does not let jobs turn the interposer off, so it was loaded.")
			}
			return
		}
		t.log.WithError(cause).Error("the job runs without the interposer")
	}
	if first.Mode == share.Timeslice {
		grant.Warning = fmt.Sprintf("the job runs without the interposer (%v), so its share of GPU time is not enforced, "+
			"and its memory limit of %s is only watched.", cause, share.FormatSize(*first.MemoryLimit))
		n.mu.Lock()
		defer n.mu.Unlock()
		t.noteLocked(share.NoteNotEnforced, grant.Warning)
		t.run.Allocations[0].Cap, t.run.Allocations[0].ComputeLimit = share.Uncapped, 1
	}
}

func (n *Node) openMeter(grant *share.Grant, t *tenant, cfg config.Config) error {
	library, err := interposerPath(cfg)
	if err != nil {
		return err
	}
	run := n.snapshot(t)
	first := run.Allocations[0]
	settings := meter.Settings{
		ContextBytes:      uint64(cfg.Memory.ContextReserve),
		TerminateOnSignal: first.Mode == share.MPS,
		Hint:              fmt.Sprintf("The job holds %d of the GPU's %d shares: ask for more with --gres=%s:N or --gpu-share.", first.Count, first.CountPerGPU, first.GRES),
	}
	if first.MemoryLimit != nil && first.GRES != "gpu" {
		settings.MemoryLimit = *first.MemoryLimit
	}
	page, err := meter.Open(t.dir.Meter(), settings)
	if errors.Is(err, os.ErrNotExist) {
		page, err = meter.Create(t.dir.Meter(), run.UID, settings)
	}
	if err != nil {
		return err
	}
	grant.Preload, grant.Env["COTENANT_METER"] = library, page.Path()
	n.mu.Lock()
	earlier := t.page
	t.page = page
	n.mu.Unlock()
	if first.Mode == share.Timeslice {
		n.schedule(t, page, run)
	}
	if first.Mode == share.MPS {
		if _, err := n.dyingBell.Watch(page); err != nil {
			t.log.Warn(err)
		}
	}
	if earlier != nil {
		return earlier.Close()
	}
	return nil
}

func (n *Node) schedule(t *tenant, page *meter.Page, run share.Run) {
	first, scheduler := run.Allocations[0], t.seats[0].card.scheduler
	scheduler.Add(t.owner(), page, min(first.Share, first.ComputeLimit), first.ComputeLimit)
	if len(run.Nodes) > 1 {
		scheduler.SetCollective(t.owner(), true)
		if first.ComputeLimit < 1 {
			n.note(t, share.NoteNotEnforced, "--gpu-limit is not in force for a job on several nodes, since holding back one rank would stall the others.")
		}
	}
}

func interposerPath(cfg config.Config) (string, error) {
	library := cfg.Interposer.Library
	if library == "" {
		self, err := os.Executable()
		if err != nil {
			return "", err
		}
		library = filepath.Join(filepath.Dir(self), interposerName)
	}
	_, err := os.Stat(library)
	return library, err
}

package e2e

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

// onRealGPUs runs a script in a sandbox for which the emulated machine stands for this one.
func onRealGPUs(t *testing.T, machine *emu.Machine, visible, script string, flags ...string) (string, error) {
	t.Helper()
	cmd := emutest.Command(t, machine, emutest.Product(t, "cotenant-sandbox"), "run", "--real-gpus", "--cpus=16", "--set=driver_root="+machine.Dir())
	cmd.Args = append(append(cmd.Args, flags...), "--", "sh", "-ec", script)
	if visible != "" {
		cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES="+visible)
	}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// occupy starts a process on a GPU, outside any Slurm.
func occupy(t *testing.T, machine *emu.Machine, gpu emu.GPU) {
	t.Helper()
	job := emutest.Command(t, machine, emutest.Product(t, "gpuload"), "info", "idle=1h")
	job.Env = append(job.Env, "CUDA_VISIBLE_DEVICES="+gpu.UUID)
	output, err := job.StdoutPipe()
	must(t, errors.Join(err, job.Start()))
	t.Cleanup(func() { _ = job.Wait() })
	_, err = bufio.NewReader(output).ReadString('\n')
	must(t, err)
}

func TestRealGPUsRunShares(t *testing.T) {
	t.Parallel()
	machine, logs := emutest.New(t, emu.Spec{Model: "a30", GPUs: 2}), t.TempDir()
	output, err := onRealGPUs(t, machine, "", `
		sinfo --noheader --format=%G
		srun --export=NONE --gpu-share=25% $COTENANT_SANDBOX/bin/gpuload alloc=1G busy=1ms
		srun --gpu-share=25% gpuload alloc=7G || true
		srun --gres=gpu:2 gpuload info`, "--keep-logs="+logs)
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	(&rig{t: t}).want(output, "gpu:a30:2,shard:a30:16", "alloc: bytes=1073741824", "cotenant: out of GPU memory", "devices=2")
	if used, err := machine.Usage(); err != nil || len(used) != 3 {
		t.Errorf("the machine's own driver saw the contexts %v, %v", used, err)
	}
	agentLogs, _ := filepath.Glob(filepath.Join(logs, "cotenantd-*.log"))
	if _, err := os.Stat(filepath.Join(logs, "munge.key")); err == nil || len(agentLogs) != 1 {
		t.Errorf("--keep-logs kept the key, or the agent's logs %v", agentLogs)
	}
}

func TestRealGPUsKeepToTheOneChosen(t *testing.T) {
	t.Parallel()
	machine := emutest.New(t, emu.Spec{GPUs: 4, MIGGPUs: 1})
	gpus := machine.GPUs()
	occupy(t, machine, gpus[0])
	occupy(t, machine, gpus[2])
	output, err := onRealGPUs(t, machine, gpus[1].UUID, `
		for options in --gres=gpu:1 --gres=shard:2 '--gres=shard:2 --gpu-mode=mps' ''; do srun $options gpuload info; done`, "--no-cgroups")
	if err != nil || strings.Count(output, gpus[1].UUID) != 4 || strings.Count(output, "devices=1") != 4 {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestRealGPUsAreRefusedUnlessFree(t *testing.T) {
	t.Parallel()
	machine := emutest.New(t, emu.Spec{GPUs: 3, MIGGPUs: 1})
	gpus := machine.GPUs()
	occupy(t, machine, gpus[0])
	for _, c := range []struct{ visible, flag, words string }{
		{"", "--stock", "is in use"},
		{gpus[0].UUID, "--stock", "is in use"},
		{gpus[2].UUID, "--stock", "MIG mode"},
		{gpus[1].UUID + "," + gpus[2].UUID, "--stock", "all GPUs or one"},
		{"7", "--stock", "0 of this machine's 3"},
		{gpus[1].UUID, "--set=mode=mig", "no MIG instances"},
		{gpus[1].UUID, "--set=driver_root=/nowhere", "driver_root=DIR"},
		{gpus[1].UUID, "--nodes=2", "[nodes real-gpus] were all set"},
	} {
		if output, err := onRealGPUs(t, machine, c.visible, "true", c.flag); err == nil || !strings.Contains(output, c.words) {
			t.Errorf("%+v: %v\n%s", c, err, output)
		}
	}
	if _, err := exec.LookPath("nvidia-smi"); err != nil {
		output, err := exec.Command(emutest.Product(t, "cotenant-sandbox"), "run", "--real-gpus", "--", "true").CombinedOutput()
		if err == nil || !strings.Contains(string(output), "driver installed") {
			t.Errorf("with no driver: %v\n%s", err, output)
		}
	}
}

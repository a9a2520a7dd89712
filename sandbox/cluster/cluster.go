package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/cpu"
	"cotenant/sandbox/emu"
)

// DirVariable names the sandbox's directory to the commands that run in it.
const DirVariable = "COTENANT_SANDBOX"

const (
	dirPrefix    = "cotenant-"
	recordName   = "sandbox.json"
	startTimeout = 5 * time.Minute // in an emulated machine, setting up MariaDB alone takes 90 s
)

// Cluster is a sandbox's record. It is kept in its directory, for the processes that come later.
type Cluster struct {
	Options
	Dir          string
	NodeNames    []string
	ReservedNode string // With Site, this one more node is reserved for another user.
	Cgroups      string // "v1", "v2", or "" for none

	Real      []RealGPU // empty if the GPUs are emulated
	OnlyGPU   string    // the UUID of the one GPU that was chosen among several real ones
	MadeSlice bool      // cgroup v2 had no system.slice before
}

// New checks the options and makes the directory. From then on, call Stop.
func New(options Options) (*Cluster, error) {
	options = options.asSite()
	// Slurm's CPU numbers are true only if the node declares the threads that the machine has.
	if cores, err := cpu.ReadTopology("/sys"); err == nil && options.Threads == 1 && len(cores)*cores[0].Threads.Size() == options.CPUs {
		options.Threads = cores[0].Threads.Size()
	}
	if err := options.check(); err != nil {
		return nil, err
	}
	c := &Cluster{Options: options}
	if err := c.survey(); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(baseDir(), dirPrefix)
	if err != nil {
		return nil, err
	}
	c.Dir = dir
	// Slurm names its cgroups after the nodes, so two sandboxes must not share a name.
	tag := make([]byte, 4)
	for i := range tag {
		tag[i] = byte('a' + rand.IntN(26))
	}
	for i := range options.Nodes {
		c.NodeNames = append(c.NodeNames, fmt.Sprintf("%s%d", tag, i+1))
	}
	if options.Site {
		c.ReservedNode = fmt.Sprintf("%s%d", tag, options.Nodes+1)
	}
	record, err := json.Marshal(c)
	if err = errors.Join(err, os.Chmod(dir, 0o755), os.WriteFile(c.Path(recordName), record, 0o600)); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return c, nil
}

// survey finds what the sandbox needs of this machine, and changes nothing.
func (c *Cluster) survey() error {
	if c.Products == "" {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		c.Products = filepath.Dir(self)
	}
	for _, program := range []string{"munged", "slurmctld", "slurmd", "sbatch"} {
		if _, err := c.findProgram(program); err != nil {
			return err
		}
	}
	if !c.NoCgroups {
		c.Cgroups = usableCgroups()
		c.MadeSlice = c.Cgroups == "v2" && !exists(systemSlice)
	}
	if c.KeepLogs != "" {
		var err error
		if c.KeepLogs, err = filepath.Abs(c.KeepLogs); err == nil {
			err = os.MkdirAll(c.KeepLogs, 0o755)
		}
		if err != nil {
			return fmt.Errorf("--keep-logs: %w", err)
		}
	}
	if c.RealGPUs {
		return c.findRealGPUs()
	}
	return nil
}

// Find opens the sandbox in dir, or this user's only one if dir is empty.
func Find(dir string) (*Cluster, error) {
	if dir != "" {
		return open(dir)
	}
	dirs, _ := filepath.Glob(filepath.Join(baseDir(), dirPrefix+"*"))
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { _, err := open(dir); return err != nil })
	if len(dirs) != 1 {
		return nil, fmt.Errorf("you have %d sandboxes %v: use the shell that `cotenant-sandbox up` set up, or set %s", len(dirs), dirs, DirVariable)
	}
	return open(dirs[0])
}

func baseDir() string {
	base := os.TempDir()
	if info, err := os.Stat(base); len(base) > 20 || err != nil || info.Mode()&0o001 == 0 {
		return "/tmp" // Unix sockets need short paths, and jobs of any user must reach them
	}
	return base
}

func open(dir string) (*Cluster, error) {
	var c Cluster
	record, err := os.ReadFile(filepath.Join(dir, recordName))
	if err != nil || json.Unmarshal(record, &c) != nil || c.Dir != filepath.Clean(dir) || !ownedByUs(dir) {
		return nil, fmt.Errorf("%q is not a sandbox of yours: has it been removed already?", dir)
	}
	return &c, nil
}

// Start writes the configuration and returns when the cluster takes jobs.
func (c *Cluster) Start(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	steps := []func(context.Context) error{c.configure, c.startMunge, c.startAccounting, c.startSlurm, c.reserve}
	if !c.Stock {
		steps = append(steps, c.StartAgents, c.WriteFilterTable, c.StartCoscheduler)
	}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Path is a place in the sandbox's directory.
func (c *Cluster) Path(parts ...string) string {
	return filepath.Join(append([]string{c.Dir}, parts...)...)
}

// RunDir is a node's run_dir.
func (c *Cluster) RunDir(node string) string { return c.Path("nodes", node, "run") }

// Machine is a node's emulated GPUs.
func (c *Cluster) Machine(node string) (*emu.Machine, error) { return emu.Open(c.driverRoot(node)) }

func (c *Cluster) driverRoot(node string) string { return c.Path("nodes", node, "driver") }

// Variables point Slurm's commands and ours at the sandbox.
func (c *Cluster) Variables() []string {
	variables := []string{
		"SLURM_CONF=" + c.Path("etc", "slurm.conf"),
		"PATH=" + c.searchPath(),
		DirVariable + "=" + c.Dir,
	}
	if c.Site {
		variables = append(variables, "COTENANT_CONFIG="+c.loginSettings())
	}
	return variables
}

func (c *Cluster) searchPath() string { return c.Path("bin") + ":" + os.Getenv("PATH") }

// Command prepares a program to run in the sandbox. Stop ends whatever it leaves behind.
func (c *Cluster) Command(ctx context.Context, name string, args ...string) *exec.Cmd {
	if own := c.Path("bin", name); !strings.Contains(name, "/") && exists(own) {
		name = own
	}
	cmd := exec.CommandContext(ctx, name, args...)
	// Inside a job on a real cluster, these would point at that job and that cluster.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return slices.ContainsFunc([]string{"SLURM_", "SLURMD_", "SBATCH_", "SALLOC_", "SRUN_", "CUDA_", "COTENANT_CONFIG=", "COTENANT_METER="},
			func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	})
	cmd.Env = append(append(cmd.Env, c.Variables()...), c.memberMark())
	return cmd
}

func (c *Cluster) startMunge(ctx context.Context) error {
	err := c.Spawn("munged", nil, "munged", "--foreground", "--force", "--key-file="+c.Path("etc", "munge.key"),
		"--socket="+c.MungeSocket(), "--pid-file="+c.Path("run", "munged.own.pid"), "--seed-file="+c.Path("run", "munged.seed"))
	if err != nil {
		return err
	}
	return c.Await(ctx, "munged", func() bool { return exists(c.MungeSocket()) })
}

// MungeSocket is where the sandbox's munged listens.
func (c *Cluster) MungeSocket() string { return c.Path("run", "munge.sock") }

func (c *Cluster) startSlurm(ctx context.Context) error {
	if err := c.StartController(ctx); err != nil {
		return err
	}
	for _, node := range c.allNodes() {
		if err := c.StartSlurmd(node); err != nil {
			return err
		}
	}
	for _, node := range c.allNodes() {
		err := c.Await(ctx, "slurmd-"+node, func() bool {
			state, _ := c.Command(ctx, "sinfo", "--noheader", "--nodes="+node, "--format=%T").Output()
			return slices.Contains([]string{"idle", "reserved"}, strings.TrimSpace(string(state)))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// RestartSlurm stops slurmctld and every slurmd and starts them again, as a change of GRES or plugins needs.
func (c *Cluster) RestartSlurm(ctx context.Context) error {
	var problems []error
	for _, node := range c.allNodes() {
		problems = append(problems, c.Signal("slurmd-"+node, syscall.SIGTERM))
	}
	if err := errors.Join(append(problems, c.Signal("slurmctld", syscall.SIGTERM), os.Remove(c.Log("slurmctld")))...); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	return c.startSlurm(ctx)
}

// StartController starts slurmctld, with the state that an earlier one saved.
func (c *Cluster) StartController(ctx context.Context) error {
	if err := c.Spawn("slurmctld", nil, "slurmctld", "-D", "-i"); err != nil {
		return err
	}
	return c.Await(ctx, "slurmctld", func() bool {
		log, _ := os.ReadFile(c.Log("slurmctld"))
		if !strings.Contains(string(log), "Running as primary controller") {
			return false // asking too early costs a second, in which scontrol tries again
		}
		reply, _ := c.Command(ctx, "scontrol", "ping").Output()
		return strings.Contains(string(reply), "UP")
	})
}

// StartSlurmd starts a node's slurmd.
func (c *Cluster) StartSlurmd(node string) error {
	return c.Spawn("slurmd-"+node, []string{"COTENANT_NODE=" + node, "COTENANT_CONFIG=" + c.NodeSettings()}, "slurmd", "-D", "-N", node)
}

// StartAgents starts the agents that are not running.
func (c *Cluster) StartAgents(ctx context.Context) error {
	for _, node := range c.allNodes() {
		if c.PID(AgentName(node)) != 0 {
			continue
		}
		env := []string{"COTENANT_CONFIG=" + c.NodeSettings()}
		if !c.RealGPUs {
			machine, err := c.Machine(node)
			if err != nil {
				return err
			}
			env = append(env, "LD_LIBRARY_PATH="+machine.LibDir(), "PATH="+machine.BinDir()+":"+c.searchPath())
		}
		if err := c.Spawn(AgentName(node), env, c.Path("bin", "cotenantd"), "--node="+node); err != nil {
			return err
		}
	}
	for _, node := range c.allNodes() {
		err := c.Await(ctx, AgentName(node), func() bool {
			_, err := api.Call(ctx, api.Socket(c.RunDir(node)), api.Request{Op: api.Status})
			return err == nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// KillAgents sends SIGKILL to the agents, and waits until they have gone.
func (c *Cluster) KillAgents() error {
	var problems []error
	for _, node := range c.allNodes() {
		problems = append(problems, c.Kill(AgentName(node)))
	}
	return errors.Join(problems...)
}

// AgentName is the name of a node's agent, for Log, PID and Kill.
func AgentName(node string) string { return "cotenantd-" + node }

// WriteFilterTable gives the submit filter its table, once every agent has published its GPUs.
func (c *Cluster) WriteFilterTable(ctx context.Context) error {
	if c.NoFilter {
		return nil
	}
	return c.Await(ctx, AgentName(c.NodeNames[0]), func() bool {
		return c.Command(ctx, "cotenant", "filter-table", "--output="+c.Path("etc", "gpus.lua")).Run() == nil
	})
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

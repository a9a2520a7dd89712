package selftest

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

// exitLimit is how long a process has to end by itself before it is killed.
const exitLimit = 8 * time.Second

// untilStopped, in an argument, stands for a file that appears when the process should end.
const untilStopped = "STOP_FILE"

// line is a result from gpuload, the probe or a script.
type line struct {
	Phase         string  `json:"phase"`
	UUID          string  `json:"uuid"`
	Version       string  `json:"version"`
	Devices       int     `json:"devices"`
	SMs           int     `json:"sms"`
	Bytes         uint64  `json:"bytes"`
	TotalBytes    uint64  `json:"total_bytes"`
	FreeBytes     uint64  `json:"free_bytes"`
	Launched      uint64  `json:"launched"`
	Speed         float64 `json:"speed"`
	Ns            float64 `json:"ns"`
	TurnNs        float64 `json:"turn_ns"`
	AwayNs        float64 `json:"away_ns"`
	SlowNs        float64 `json:"slow_ns"`
	Kernels       uint64  `json:"kernels"`
	KernelSeconds float64 `json:"kernel_s"`
	Job           int64   `json:"job"`
	Computes      bool    `json:"computes"`
	Result        int     `json:"result"`
	State         int     `json:"state"`
	Name          string  `json:"name"`
	Value         float64 `json:"value"`
	Unit          string  `json:"unit"`
}

// environment is what a process gets beyond the basics.
type environment map[string]string

// process is a running CUDA program. It is gone when its trial ends.
type process struct {
	trial    *trial
	command  *exec.Cmd
	input    io.WriteCloser
	stopFile string
	lines    chan line
	job      atomic.Int64 // its id in Slurm, if the process is an srun

	ended chan struct{}
	err   error    // once ended
	words []string // once ended: its lines that were no results
}

func (t *trial) gpuload(arguments ...string) []string {
	return append([]string{filepath.Join(t.Products, gpuloadFile), "--json"}, arguments...)
}

func (t *trial) probe(arguments ...string) []string {
	return append([]string{filepath.Join(t.Products, probeFile)}, arguments...)
}

// environ keeps out the caller's own limits, and a site's MPS daemon in the default folder.
func (t *trial) environ(extra environment) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		if strings.HasPrefix(entry, "COTENANT_SANDBOX") { // by these a sandbox finds what to end
			return false
		}
		return slices.ContainsFunc([]string{"CUDA_", "COTENANT_", "PYTORCH_", "LD_PRELOAD="}, func(prefix string) bool {
			return strings.HasPrefix(entry, prefix)
		})
	})
	env = append(env, "CUDA_VISIBLE_DEVICES="+t.gpu.UUID, "CUDA_CACHE_DISABLE=1", "CUDA_MPS_PIPE_DIRECTORY="+filepath.Join(t.dir, "no-mps"))
	for name, value := range extra {
		env = append(env, name+"="+value) // the last of a name counts
	}
	return env
}

func (t *trial) start(env environment, argv []string) (*process, error) {
	return t.startAs(syscall.SysProcAttr{}, env, argv)
}

func (t *trial) startAs(attributes syscall.SysProcAttr, env environment, argv []string) (*process, error) {
	dir, err := t.tempDir()
	if err = errors.Join(err, t.ctx.Err()); err != nil {
		return nil, err
	}
	p := &process{trial: t, stopFile: filepath.Join(dir, "stop"), lines: make(chan line, 64), ended: make(chan struct{})}
	p.command = exec.Command(argv[0])
	for _, argument := range argv[1:] {
		p.command.Args = append(p.command.Args, strings.Replace(argument, untilStopped, p.stopFile, 1))
	}
	p.command.Env = t.environ(env)
	// In a group of its own, an MPS client is not killed in mid-kernel by Ctrl-C.
	attributes.Setpgid = true
	if attributes.Cloneflags&syscall.CLONE_NEWPID == 0 { // there, Go would take the unseen parent for a dead one
		attributes.Pdeathsig = syscall.SIGKILL
	}
	p.command.SysProcAttr = &attributes
	if p.input, err = p.command.StdinPipe(); err != nil {
		return nil, err
	}
	output, err := p.command.StdoutPipe()
	if err != nil {
		return nil, err
	}
	p.command.Stderr = p.command.Stdout
	if err := p.command.Start(); err != nil {
		return nil, err
	}
	t.raw("$ %s %s  [pid %d%s]", filepath.Base(argv[0]), strings.Join(argv[1:], " "), p.pid(), env.summary())
	go p.follow(output)
	t.atEnd(func() { _ = p.stop() })
	return p, nil
}

func (e environment) summary() string {
	var summary string
	if e["CUDA_MPS_PIPE_DIRECTORY"] != "" {
		summary += ", MPS"
	}
	if e["LD_PRELOAD"] != "" {
		summary += ", interposer"
	}
	return summary
}

func (p *process) pid() int { return p.command.Process.Pid }

func (p *process) follow(output io.Reader) {
	for scanner := bufio.NewScanner(output); scanner.Scan(); {
		p.trial.raw("%d: %s", p.pid(), scanner.Text())
		var result line
		if json.Unmarshal(scanner.Bytes(), &result) != nil || result.Phase == "" {
			p.words = append(p.words, scanner.Text())
		} else if result.Phase == "figure" {
			p.trial.figure(result.Name, result.Value, result.Unit)
		} else if result.Job != 0 {
			p.job.Store(result.Job)
		} else if len(p.lines) < cap(p.lines) {
			p.lines <- result
		}
	}
	if err := p.command.Wait(); err != nil {
		p.err = fmt.Errorf("%s ended with %w: %s", filepath.Base(p.command.Path), err, p.lastWords())
	}
	close(p.ended)
	close(p.lines)
}

// lastWords prefers the program's own to those that srun and cotenant add when it has failed.
func (p *process) lastWords() string {
	for _, line := range slices.Backward(p.words) {
		if !strings.HasPrefix(line, "srun:") && !strings.HasPrefix(line, "cotenant:") {
			return line
		}
	}
	return strings.Join(p.words, "; ")
}

func (p *process) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

// said looks for words in the output of a process that has ended.
func (p *process) said(words string) bool {
	return p.hasEnded() && slices.ContainsFunc(p.words, func(line string) bool { return strings.Contains(line, words) })
}

// await gives the process's next result of a phase.
func (p *process) await(phase string) (line, error) {
	for {
		select {
		case <-p.trial.ctx.Done():
			return line{}, p.trial.ctx.Err()
		case result, open := <-p.lines:
			if !open && p.err != nil {
				return line{}, p.err
			} else if !open {
				return line{}, fmt.Errorf("%s ended with no result for %q", filepath.Base(p.command.Path), phase)
			} else if result.Phase == phase {
				return result, nil
			}
		}
	}
}

func (p *process) wait() error {
	select {
	case <-p.ended:
		return p.err
	case <-p.trial.ctx.Done():
		return p.trial.ctx.Err()
	}
}

// letGo ends the process's wait for untilStopped.
func (p *process) letGo() { _ = os.WriteFile(p.stopFile, nil, 0o600) } // failing that, it is killed in the end

// stop asks the process to end, and says how it did.
func (p *process) stop() error {
	p.letGo()
	_ = p.input.Close()
	select {
	case <-p.ended:
		return p.err
	case <-time.After(exitLimit):
	}
	_ = p.command.Process.Kill()
	select {
	case <-p.ended:
	case <-time.After(exitLimit): // stuck in the driver
	}
	return fmt.Errorf("%s hung, and was killed", filepath.Base(p.command.Path))
}

// startUntil starts a program and waits for one of its results.
func (t *trial) startUntil(phase string, env environment, argv []string) (*process, line, error) {
	p, err := t.start(env, argv)
	if err != nil {
		return nil, line{}, err
	}
	result, err := p.await(phase)
	return p, result, err
}

// ask runs a program to its end, for one of its results.
func (t *trial) ask(phase string, env environment, argv []string) (line, error) {
	p, result, err := t.startUntil(phase, env, argv)
	if err != nil {
		return result, err
	}
	return result, p.wait()
}

func (t *trial) run(env environment, argv []string) error {
	p, err := t.start(env, argv)
	if err != nil {
		return err
	}
	return p.wait()
}

// startBusy gives a process that holds 256 MiB, and has work in flight until it is stopped.
// It then runs one more burst, so a clean end shows that its context was still sound.
func (t *trial) startBusy(env environment) (*process, error) {
	p, _, err := t.startUntil("busy", env, t.gpuload("--burst=50ms", "alloc=256M", "busy=1ms", "busy-until="+untilStopped, "busy=1ms"))
	return p, err
}

// asStranger runs a program as a user who has no rights.
var asStranger = syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}

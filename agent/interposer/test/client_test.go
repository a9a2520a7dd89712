package test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"cotenant/agent/meter"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

const (
	library     = "libcotenant_interposer.so"
	mib         = 1 << 20
	gib         = 1 << 30
	outOfMemory = 2
)

// scratch is open to all, since NVIDIA's own driver is run as another user.
var scratch string

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "interposer"); err == nil {
		err = os.Chmod(scratch, 0o755)
	}
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratch)
	m.Run()
}

var building sync.Mutex

// build compiles a file of testdata, once.
func build(t *testing.T, name string, flags ...string) string {
	t.Helper()
	return buildAs(t, name, name, flags...)
}

func buildAs(t *testing.T, name, source string, flags ...string) string {
	t.Helper()
	building.Lock()
	defer building.Unlock()
	path := filepath.Join(scratch, name)
	if _, err := os.Stat(path); err != nil {
		usual := []string{"-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", path, "testdata/" + source + ".c", "-ldl"}
		output(t, exec.Command("cc", append(usual, flags...)...))
	}
	return path
}

func output(t *testing.T, command *exec.Cmd) string {
	t.Helper()
	text, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command.Args, err, text)
	}
	return string(text)
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

type job struct {
	t       *testing.T
	machine *emu.Machine
	page    *meter.Page
}

func newJob(t *testing.T, settings meter.Settings) *job {
	t.Helper()
	return newJobOn(t, emu.Settings{}, settings)
}

func newJobOn(t *testing.T, driver emu.Settings, settings meter.Settings) *job {
	t.Helper()
	return newJobOf(t, emutest.New(t, emu.Spec{Settings: driver}), settings)
}

func newJobOf(t *testing.T, machine *emu.Machine, settings meter.Settings) *job {
	t.Helper()
	page, err := meter.Create(filepath.Join(t.TempDir(), "page"), os.Getuid(), settings)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { page.Close() })
	return &job{t, machine, page}
}

// command runs a program in the job. Later entries of env win.
func (j *job) command(program string, env ...string) *exec.Cmd {
	command := emutest.Command(j.t, j.machine, program)
	command.Env = append(command.Env, "LD_PRELOAD="+emutest.Product(j.t, library), "COTENANT_METER="+j.page.Path())
	command.Env = append(command.Env, env...)
	return command
}

func (j *job) read() meter.Reading {
	j.t.Helper()
	reading, err := j.page.Read()
	if err != nil {
		j.t.Fatal(err)
	}
	return reading
}

func (j *job) wantUsed(bytes uint64) {
	j.t.Helper()
	if used := j.read().MemoryUsed; used != bytes {
		j.t.Fatalf("the job uses %d MiB, want %d", used/mib, bytes/mib)
	}
}

// order keeps renewing an order, as the scheduler would, until the test ends.
func (j *job) order(order meter.Order) (end func()) {
	give := func() {
		if err := j.page.Command(order, meter.Waits{}); err != nil {
			j.t.Error(err)
		}
	}
	give()
	done := make(chan struct{})
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(5 * time.Millisecond):
				give()
			}
		}
	})
	end = sync.OnceFunc(func() {
		close(done)
		renewing.Wait()
	})
	j.t.Cleanup(end)
	return end
}

// client drives testdata/client.c.
type client struct {
	t       *testing.T
	command *exec.Cmd
	input   io.Writer
	answers chan string
	stderr  string
	cells   [2]uint64
}

func start(t *testing.T, command *exec.Cmd) *client {
	t.Helper()
	stderr, err := os.CreateTemp(t.TempDir(), "stderr")
	if err != nil {
		t.Fatal(err)
	}
	defer stderr.Close()
	command.Stderr = stderr
	c := &client{t: t, command: command, answers: make(chan string, 1024), stderr: stderr.Name()}
	if c.input, err = command.StdinPipe(); err != nil {
		t.Fatal(err)
	}
	stdout, err := command.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		defer close(c.answers)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			c.answers <- lines.Text()
		}
	}()
	t.Cleanup(c.kill)
	return c
}

func (j *job) client(env ...string) *client {
	return start(j.t, j.command(build(j.t, "client"), env...))
}

// process starts a client with a context in cell 2 and a kernel in cell 3.
func (j *job) process(env ...string) *client {
	j.t.Helper()
	c := j.client(env...)
	c.openContext()
	return c
}

func (c *client) openContext() {
	c.t.Helper()
	c.ok("cuInit 0", "cuDevicePrimaryCtxRetain &2 0", "cuCtxSetCurrent $2", "cuModuleLoadData &3 &63", "cuModuleGetFunction &3 $3 &63")
}

func (c *client) kill() {
	_ = c.command.Process.Kill() // it may have ended
	_ = c.command.Wait()
}

func (c *client) send(line string) {
	c.t.Helper()
	if _, err := fmt.Fprintln(c.input, line); err != nil {
		c.t.Fatalf("%s: %v", line, err)
	}
}

func (c *client) answer() string {
	c.t.Helper()
	select {
	case answer, open := <-c.answers:
		if !open {
			c.t.Fatalf("the client ended: %v\n%s", c.command.Wait(), c.said())
		}
		return answer
	case <-time.After(30 * time.Second):
		c.t.Fatal("the client hangs")
		return ""
	}
}

func (c *client) want(result int, line string) {
	c.t.Helper()
	c.send(line)
	var got int
	if _, err := fmt.Sscan(c.answer(), &got, &c.cells[0], &c.cells[1]); err != nil || got != result {
		c.t.Fatalf("%s: result %d, want %d (%v)\n%s", line, got, result, err, c.said())
	}
}

func (c *client) ok(lines ...string) {
	c.t.Helper()
	for _, line := range lines {
		c.want(0, line)
	}
}

// setKernel makes the launches that follow last this long.
func (c *client) setKernel(length time.Duration) { c.ok(fmt.Sprintf("set 4 &5 %d", length)) }

func launch(stream string) string { return "cuLaunchKernel $3 1 1 1 1 1 1 0 " + stream + " &4 0" }

func (c *client) where(function string) (file, symbol string) {
	c.t.Helper()
	c.send("where " + function)
	file, symbol, _ = strings.Cut(c.answer(), " ")
	return file, symbol
}

func (c *client) said() string {
	text, _ := os.ReadFile(c.stderr)
	return string(text)
}

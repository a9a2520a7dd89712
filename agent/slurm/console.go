package slurm

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"time"
)

const (
	// consoleWait is how long a job queues for the console before it starts an scontrol of its own.
	consoleWait = 500 * time.Millisecond
	// greetingWait tells an scontrol built without readline, which prints nothing until it exits.
	greetingWait = 5 * time.Second
	// consoleLife lets an upgraded scontrol and a changed slurm.conf take over.
	consoleLife = 24 * time.Hour
	// consoleRetry spaces the tries to start a console that does not greet.
	consoleRetry = 10 * time.Minute

	prompt = "scontrol: "
)

// errNoConsole means that the question must be put to a new scontrol.
var errNoConsole = errors.New("no console answers")

// A console is an scontrol that stays and reads commands. Each new scontrol fetches the whole
// cluster's node table before it shows a job's details; one that stays does so once.
type console struct {
	open      atomic.Bool
	questions chan question
}

type question struct {
	jobID  string
	answer chan answer
}

type answer struct {
	text string
	err  error
}

// WithConsole returns a client that asks about jobs through one scontrol until ctx ends.
// While that one is busy or broken, the client works as any other.
func (c Client) WithConsole(ctx context.Context) Client {
	c.console = &console{questions: make(chan question)}
	go func() {
		for ctx.Err() == nil {
			if err := c.console.serve(ctx, c); err != nil {
				select {
				case <-ctx.Done():
				case <-time.After(consoleRetry):
				}
			}
		}
	}()
	return c
}

func (c *console) showJob(ctx context.Context, id string) (string, error) {
	if c == nil || !c.open.Load() || !IsExactJobID(id) {
		return "", errNoConsole
	}
	asked := question{id, make(chan answer, 1)}
	select {
	case c.questions <- asked:
	case <-time.After(consoleWait):
		return "", errNoConsole
	}
	select {
	case got := <-asked.answer:
		return got.text, got.err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// serve answers with one scontrol until that is old or has failed. An error means that it never worked.
func (c *console) serve(ctx context.Context, client Client) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	s, err := startSession(client.command(ctx, "scontrol", "--local", "--details"))
	if err != nil {
		return err
	}
	defer s.close()
	if _, err := s.ask("", greetingWait); err != nil {
		return err
	}
	c.open.Store(true)
	defer c.open.Store(false)
	for old := time.After(consoleLife); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-old:
			return nil
		case asked := <-c.questions:
			text, err := s.showJob(asked.jobID)
			asked.answer <- answer{text, err}
			if err != nil && !isNoJob(err) {
				return nil
			}
		}
	}
}

// A session is one scontrol. It exits when its input closes, so also when the agent is killed.
type session struct {
	cmd    *exec.Cmd
	input  io.Writer
	output *os.File // its standard output and standard error
	lines  *bufio.Reader
}

func startSession(cmd *exec.Cmd) (*session, error) {
	output, theirs, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	cmd.Stdout, cmd.Stderr = theirs, theirs
	cmd.Env = append(cmd.Env, "TERM=dumb", "INPUTRC=/dev/null")
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, output.Close())
	}
	return &session{cmd, input, output, bufio.NewReader(output)}, nil
}

func (s *session) close() {
	_ = s.cmd.Process.Kill()
	_ = s.cmd.Wait()
	s.output.Close()
}

func (s *session) showJob(id string) (string, error) {
	text, err := s.ask("show job "+id+"\n", commandTimeout)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return "", errors.New("scontrol: " + timedOut)
	}
	if err != nil {
		return "", errNoConsole
	}
	// Only readline's echo and Slurm's own complaints come before a job, never a user's text.
	text = strings.TrimPrefix(strings.TrimPrefix(text, prompt), "show job "+id+"\n")
	if at := strings.Index("\n"+text, "\nJobId="); at >= 0 {
		return text[at:], nil
	}
	if err := fmt.Errorf("scontrol: %.300s", strings.TrimSpace(text)); isNoJob(err) || IsAway(err) {
		return "", err
	}
	return "", errNoConsole
}

// ask returns what the commands print. A word that no job's text can guess, which scontrol repeats
// without asking slurmctld, marks the end.
func (s *session) ask(commands string, timeout time.Duration) (string, error) {
	mark := rand.Text() + "x" // digits at the end would be read as a host's number
	echo := "show hostnames " + mark + "\n"
	if _, err := io.WriteString(s.input, commands+echo); err != nil {
		return "", err
	}
	if err := s.output.SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return "", err
	}
	var text strings.Builder
	for {
		line, err := s.lines.ReadString('\n')
		switch {
		case err != nil:
			return "", err
		case strings.HasSuffix(line, echo):
		case strings.HasSuffix(line, mark+"\n"):
			return text.String(), nil
		default:
			text.WriteString(line)
		}
	}
}

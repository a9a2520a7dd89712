// Package slurm is the only code that runs or parses Slurm's commands. It never goes through a
// shell, and never takes a fact from a place where a user's text could have put it.
package slurm

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	commandTimeout = 30 * time.Second
	timedOut       = "Socket timed out" // These are Slurm's own words.
	configlessCopy = "/run/slurm/conf/slurm.conf"
)

// Client runs Slurm's commands. The zero value finds them on PATH.
type Client struct {
	BinDir string // slurm_bin_dir

	console *console
}

// command prepares a command whose output does not depend on the caller's habits.
func (c Client) command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, c.locate(name), args...)
	// With systemd's INVOCATION_ID, slurmd takes our unit's cgroup for its own: it lifts the limits, or fails.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return slices.ContainsFunc([]string{"SQUEUE_", "SINFO_", "SCONTROL_", "SACCT_", "SBATCH_", "INVOCATION_ID="}, func(prefix string) bool {
			return strings.HasPrefix(entry, prefix)
		})
	})
	cmd.Env = append(cmd.Env, "SLURM_TIME_FORMAT=%s", "SLURM_BITSTR_LEN=0")
	// Unlike the client commands, slurmd does not look for the files that a configless node was sent.
	if _, err := os.Stat(configlessCopy); err == nil && name == "slurmd" && os.Getenv("SLURM_CONF") == "" {
		cmd.Env = append(cmd.Env, "SLURM_CONF="+configlessCopy)
	}
	cmd.WaitDelay = time.Second
	return cmd
}

// locate also looks where daemons are kept, since an ordinary user's PATH leaves those folders out.
func (c Client) locate(name string) string {
	candidates := []string{name, "/usr/bin/" + name, "/usr/sbin/" + name, "/usr/local/sbin/" + name}
	if c.BinDir != "" {
		candidates = []string{filepath.Join(c.BinDir, name), filepath.Join(c.BinDir, "../sbin", name)}
	}
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	return candidates[0]
}

// IsAway tells whether an error means that slurmctld did not answer.
func IsAway(err error) bool {
	return err != nil && slices.ContainsFunc([]string{"Unable to contact slurm controller", timedOut, "Zero Bytes", "standby mode", "signal: killed"},
		func(sign string) bool { return strings.Contains(err.Error(), sign) })
}

// Drain keeps new jobs off a node.
func (c Client) Drain(ctx context.Context, node, reason string) error {
	_, err := c.run(ctx, "scontrol", "update", "NodeName="+node, "State=DRAIN", "Reason="+reason)
	return err
}

// run returns a command's standard output, or an error that holds what it complained of.
func (c Client) run(ctx context.Context, name string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	return output(c.command(ctx, name, args...))
}

func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", failure(cmd, err, stderr.String(), stdout.String())
	}
	return stdout.String(), nil
}

func failure(cmd *exec.Cmd, err error, stderr, stdout string) error {
	return fmt.Errorf("%s: %.300s (%w)", filepath.Base(cmd.Path), cmp.Or(strings.TrimSpace(stderr), strings.TrimSpace(stdout)), err)
}

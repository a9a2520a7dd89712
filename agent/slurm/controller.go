package slurm

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// Controller says which ended jobs slurmctld can have reported to slurmdbd once more.
type Controller struct {
	Started time.Time
	// MinJobAge is how long it keeps an ended job; 0 for ever.
	MinJobAge time.Duration
}

// Controller asks slurmctld, in one call.
func (c Client) Controller(ctx context.Context) (Controller, error) {
	text, err := c.run(ctx, "scontrol", "show", "config")
	if err != nil {
		return Controller{}, err
	}
	return parseController(text)
}

func parseController(config string) (Controller, error) {
	started, err := strconv.ParseInt(firstSetting(config, "BOOT_TIME"), 10, 64)
	if err != nil {
		return Controller{}, fmt.Errorf("read BOOT_TIME from Slurm's configuration: %w", err)
	}
	age, err := strconv.Atoi(strings.TrimSuffix(firstSetting(config, "MinJobAge"), " sec"))
	if err != nil {
		return Controller{}, fmt.Errorf("read MinJobAge from Slurm's configuration: %w", err)
	}
	return Controller{Started: time.Unix(started, 0), MinJobAge: time.Duration(age) * time.Second}, nil
}

// Remembers tells whether slurmctld still has a job, in any state.
func (c Client) Remembers(ctx context.Context, jobID uint32) (bool, error) {
	listing, err := c.run(ctx, "squeue", "--noheader", "--states=all", "--format=%A", fmt.Sprint("--jobs=", jobID))
	if err != nil && strings.Contains(err.Error(), "Invalid job id") {
		return false, nil
	}
	return strings.TrimSpace(listing) != "", err
}

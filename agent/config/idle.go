package config

import "os/exec"

// Idle is how the policies' idle_warn and idle_cancel are carried out.
type Idle struct {
	DryRun             bool     `mapstructure:"dry_run"`
	Command            string   `mapstructure:"command"` // is run for each warning and cancel; empty for none
	ExemptUsers        []string `mapstructure:"exempt_users"`
	ExemptReservations []string `mapstructure:"exempt_reservations"`
}

func (i Idle) validate() []error {
	if i.Command == "" {
		return nil
	}
	return []error{absolute("idle.command", i.Command)}
}

// FindCommand says why idle.command cannot be run on this host. It is nil if none is set.
func (i Idle) FindCommand() error {
	if i.Command == "" {
		return nil
	}
	_, err := exec.LookPath(i.Command)
	return err
}

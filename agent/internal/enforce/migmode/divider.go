package migmode

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/google/renameio/v2"

	"cotenant/agent/gpu"
	"cotenant/agent/internal/roster"
	"cotenant/agent/mig"
)

var (
	errNotMIG   = errors.New("the GPU is no longer in MIG mode")
	errUnusable = errors.New("the GPU's MIG instances cannot be managed")
)

// divider makes and removes one card's instances, and publishes the card's Layout.
type divider struct {
	node    *roster.Roster
	card    *roster.Card
	changed func()

	mu         sync.Mutex   // is held across calls to the driver
	manager    *mig.Manager // is nil while the card is not in MIG mode, or cannot be used
	largestSMs int
	logged     string // why the card cannot be used, so that the log says it once
}

// change runs one operation on the card's instances, and brings the Layout up to date.
func (d *divider) change(operation func(*mig.Manager) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.changeLocked(operation)
}

// changeUnlessBusy is change for periodic work, which must not wait for one card's driver.
func (d *divider) changeUnlessBusy(operation func(*mig.Manager) error) error {
	if !d.mu.TryLock() {
		return nil
	}
	defer d.mu.Unlock()
	return d.changeLocked(operation)
}

func (d *divider) changeLocked(operation func(*mig.Manager) error) error {
	if !d.card.InMIGMode() {
		d.manager = nil
		d.publish(nil)
		return errNotMIG
	}
	if d.manager == nil {
		if err := d.open(); err != nil {
			return d.setAside(err)
		}
		d.logged = ""
		d.publish(roster.LayoutOf(d.manager))
	}
	err := operation(d.manager)
	layout := roster.LayoutOf(d.manager)
	if errors.Is(err, gpu.ErrHung) {
		layout.Geometry = nil // No job should wait for this card, or be sent to it.
	}
	d.publish(layout)
	return err
}

func (d *divider) open() error {
	profiles, err := d.card.MIGProfiles()
	if err != nil {
		return err
	}
	for _, profile := range profiles {
		d.largestSMs = max(d.largestSMs, profile.SMs)
	}
	cfg := d.node.Settings()
	records := journal(filepath.Join(d.node.RunDir, d.card.UUID+".mig"))
	d.manager, err = mig.NewManager(d.card.Device, records, mig.Options{
		LastResort: cfg.MIG.LastResort, KeepIdle: cfg.MIG.KeepIdle, CapabilityDir: mig.CapabilityDir(cfg.DriverRoot, d.card.Minor),
	})
	return err
}

// setAside leaves the card's instances as they are, and offers no room on it.
func (d *divider) setAside(cause error) error {
	d.publish(&roster.Layout{})
	if d.logged != cause.Error() {
		d.logged = cause.Error()
		d.node.Log.WithField("gpu", d.card.UUID).WithError(cause).Errorf("%s takes no new job until this is mended", d.card.GRES.File)
	}
	return fmt.Errorf("%w: %w", errUnusable, cause)
}

func (d *divider) publish(layout *roster.Layout) {
	before := d.card.Layout.Swap(layout)
	if before == nil || layout == nil {
		if before != layout {
			d.changed()
		}
		return
	}
	for _, instance := range layout.Instances {
		if (instance.State == mig.Stuck || instance.State == mig.Lost) && !slices.Contains(before.Instances, instance) {
			d.node.Log.WithField("gpu", d.card.UUID).Errorf("the %s instance at slice %d is %s. %s",
				instance.Profile, instance.Start, instance.State, instance.Problem)
		}
	}
	if !slices.Equal(layout.Instances, before.Instances) || layout.Geometry != before.Geometry {
		d.changed()
	}
}

// journal is the file of a MIG manager's records. It is in the run directory, which a reboot empties
// as it does the GPUs, so that a full disk or a damaged database loses no instance.
type journal string

func (j journal) Save(records []byte) error {
	return renameio.WriteFile(string(j), records, 0o600, renameio.WithTempDir(filepath.Dir(string(j))))
}

func (j journal) Load() ([]byte, error) {
	records, err := os.ReadFile(string(j))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	return records, err
}

// Package preload gives a job the interposer and its meter page. Every mode uses it.
package preload

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"cotenant/agent/config"
	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/roster"
	"cotenant/agent/meter"
	"cotenant/agent/share"
)

const (
	libraryName = "libcotenant_interposer.so"
	// MeterVariable tells the interposer where the job's meter page is.
	MeterVariable = "COTENANT_METER"
)

var errTurnedOff = errors.New("it is turned off")

// Wanted tells whether the site and the job would have the interposer loaded in this mode.
func Wanted(j *roster.Job, mode share.Mode) bool {
	settings := j.Settings.Interposer
	switch {
	case j.Settings.ObserveOnly, !settings.Enabled, slices.Contains(settings.OffPartitions, j.Partition):
		return false
	case j.Request.NoInterposer && settings.JobMayDisable:
		return false
	case !j.HoldsShare():
		by := j.Record().Sizing.By
		return settings.WholeGPUs || j.LendsCards() || by == share.ByHistory || by == share.ByTrial
	default:
		return mode != share.MIG || settings.MIG
	}
}

// Attach adds the interposer to a grant, and returns the job's meter page, which the node closes
// when the job ends. settings holds what is particular to the mode, and Attach fills in the memory
// limit. An error says why the job runs without the interposer, and has been logged if it is a fault.
func Attach(j *roster.Job, grant *share.Grant, settings meter.Settings) (*meter.Page, error) {
	if !Wanted(j, j.Allocation().Mode) {
		return nil, errTurnedOff
	}
	library, err := libraryPath(j.Settings.Interposer)
	var page *meter.Page
	if err == nil {
		page, err = openPage(j, settings)
	}
	if err != nil {
		j.Log.WithError(err).Error("the job runs without the interposer")
		return nil, err
	}
	grant.Preload = library
	grant.Env[MeterVariable] = page.Path()
	if j.Request.NoInterposer {
		j.Note(share.NoteMode, "this site does not let jobs turn the interposer off, so it was loaded.")
	}
	return page, nil
}

// Detach lets go of the job's meter page, if it has one.
func Detach(j *roster.Job) {
	if page := j.SwapPage(nil); page != nil {
		_ = page.Close() // Nothing that was written can be lost.
	}
}

// openPage takes up the page that the job already has, with its counts, or makes one.
func openPage(j *roster.Job, settings meter.Settings) (*meter.Page, error) {
	if page := j.Page(); page != nil {
		return page, nil
	}
	a := j.Allocation()
	settings.ContextBytes = j.ContextReserve()
	settings.Hint = fmt.Sprintf("The job holds %s of the GPU: ask for more with --gres=%s:N or --gpu-share.",
		share.FormatPercent(a.Share), a.GRES)
	if j.Dir.IsRestartable() {
		settings.Hint = "Its share was chosen for it. If the job cannot carry on, it starts again with a larger one."
	}
	if j.IsGuest() {
		settings.Hint = "The job is a guest: ask for more with --gpu-guest."
	}
	if j.IsGuest() || j.LendsCards() {
		settings.Headroom = guestrule.Headroom
		for i, c := range j.Cards {
			settings.Cards[i] = c.UUID
		}
	}
	if a.MemoryLimit != nil && j.HoldsShare() {
		settings.MemoryLimit, settings.GPUUUID, settings.MeasuresOnRequest = *a.MemoryLimit, a.GPUUUID, true
	}
	if j.SharesMemory() && j.Settings.Memory.Watchdog != config.WatchdogWarn {
		// A share sets this much aside beyond its limit and its context. Any more would be a neighbour's.
		settings.Overdraft = j.Card().Memory(0).Overhead()
	}
	page, err := meter.Open(j.Dir.Meter(), settings)
	if errors.Is(err, os.ErrNotExist) {
		page, err = meter.Create(j.Dir.Meter(), j.UID, settings)
	}
	if err != nil {
		return nil, err
	}
	j.SwapPage(page)
	return page, nil
}

func libraryPath(settings config.Interposer) (string, error) {
	library := settings.Library
	if library == "" {
		self, err := os.Executable()
		if err != nil {
			return "", err
		}
		library = filepath.Join(filepath.Dir(self), libraryName)
	}
	_, err := os.Stat(library)
	return library, err
}

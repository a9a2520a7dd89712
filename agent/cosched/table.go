package cosched

import (
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/config"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// The files in pack.dir. etc/cotenant_auto.lua touches submittedFile, and reads the others.
const (
	usersDir      = "users"
	versionFile   = "version"
	heartbeatFile = "heartbeat"
	submittedFile = "bell"
	refusedFile   = "refused"
)

// policy is what the site allows, and the model by which to choose within that.
type policy struct {
	config.Config
	model speed.Model
}

// plainModes are those that `mode: auto` may choose on a GPU that is not in MIG mode.
func plainModes(mps config.MPS) []share.Mode {
	if mps.IsSafe() {
		return []share.Mode{share.Timeslice, share.MPS}
	}
	return []share.Mode{share.Timeslice}
}

// table is the text of one user's file.
func (p policy) table(profiles map[profile.Key]Known, o conditions) string {
	var text strings.Builder
	text.WriteString("# Written by `cotenantd coschedule`.\n")
	for _, key := range slices.Sorted(maps.Keys(profiles)) {
		if key.Level() != profile.ByArray { // a job has no id yet when the filter sees it
			fmt.Fprintf(&text, "%s\t%s\n", key, strings.Join(p.row(profiles[key], o), "\t"))
		}
	}
	return text.String()
}

func (p policy) row(known Known, o conditions) []string {
	size := known.Size(p.model, o.Pressure)
	if known.CPUs > 0 {
		size.Reason += fmt.Sprintf("; the number of CPUs that keeps its GPU busy is %d", known.CPUs)
	}
	var row []string
	if known.Level.IsSameJob() { // Rounding up would cost a job at the edge of a count one shard more.
		row = append(row, fmt.Sprintf("share=%.4f", math.Floor(size.Share*1e4+0.01)/1e4), "reason="+size.Reason)
	}
	if doubt := known.Doubt(); doubt == "" {
		row = append(row, "firm=1")
	} else if known.Level == profile.ByWork {
		row = append(row, "doubt="+doubt)
	}
	amount := func(name string, value uint64) {
		if value > 0 {
			row = append(row, fmt.Sprint(name, "=", value))
		}
	}
	amount("mib", (size.Memory+share.MiB-1)/share.MiB)
	amount("cpus", uint64(known.CPUs))
	amount("used_cpus", uint64(size.CPUs))
	amount("host_mib", (known.HostMemory+share.MiB-1)/share.MiB)
	if !known.AdvisesMode() || p.ObserveOnly {
		return row
	}
	row = append(row, fmt.Sprintf("use=busy=%.3f bursty=%t", known.Use.Busy, known.Bursty))
	// Each node knows whether it may use MPS, so the advice supposes that it may.
	advice := o.Advise(p.model, known.Profile, share.Timeslice, share.MPS)
	row = append(row, "mode="+slurm.MarkedAdvice{Mode: advice.Mode, Cap: advice.Cap, Reason: advice.Reason}.String())
	for _, room := range o.migRoom {
		if choice, better := o.OnSlice(p.model, known.Profile, float64(room.shards)/float64(room.of), plainModes(p.MPS)...); better {
			row = append(row, fmt.Sprintf("mig_%d_of_%d=%s", room.shards, room.of, slurm.MarkText(choice.Reason)))
		}
	}
	return row
}

// writeTable replaces one user's file, if it would change.
func (s *Scheduler) writeTable(uid int, o conditions) error {
	path := filepath.Join(s.Config.Pack.Dir, usersDir, strconv.Itoa(uid))
	text := s.policy().table(s.catalog.Of(uid), o)
	if old, _ := os.ReadFile(path); string(old) == text {
		return nil
	}
	return replaceFile(path, text)
}

// dropTables removes the files of users whose runs have all been forgotten.
func (s *Scheduler) dropTables() {
	dir := filepath.Join(s.Config.Pack.Dir, usersDir)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if uid, err := strconv.Atoi(entry.Name()); err == nil && s.catalog.Of(uid) == nil {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // tried again with the next outlook
		}
	}
}

// replaceFile does not sync: every file here is made again at the next start.
func replaceFile(path, text string) error {
	if err := os.WriteFile(path+".new", []byte(text), 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

package mig

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

// Journal keeps one GPU's records. Save replaces them atomically and durably. Load gives no bytes
// before the first Save.
type Journal interface {
	Load() ([]byte, error)
	Save([]byte) error
}

const journalVersion = 1

// unknownID stands for an id that the driver has not given yet.
const unknownID = -1

type document struct {
	Version int      `json:"version"`
	BootID  string   `json:"boot_id"`
	Records []record `json:"records"`
}

// record is one of our instances. No two that are not lost overlap.
type record struct {
	Instance
	IdleSince time.Time `json:"idle_since,omitzero"`
	Marked    bool      `json:"marked,omitempty"` // see marks.go; one being created gets its mark before its compute instance
}

func currentBootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", fmt.Errorf("read the boot id: %w", err)
	}
	return strings.TrimSpace(string(id)), nil
}

func (m *Manager) load() error {
	data, err := m.journal.Load()
	if err != nil {
		return fmt.Errorf("load the MIG records: %w", err)
	}
	if len(data) == 0 {
		return nil
	}
	var saved document
	if err := json.Unmarshal(data, &saved); err != nil {
		return fmt.Errorf("the MIG records are damaged (move this GPU's .mig file out of run_dir to start afresh): %w", err)
	}
	if saved.Version != journalVersion {
		return fmt.Errorf("the MIG records have version %d and this agent reads version %d: run the agent that wrote them",
			saved.Version, journalVersion)
	}
	// Instances do not outlive a boot, so any that look like ours after one are somebody else's.
	if saved.BootID == m.options.BootID {
		m.records = saved.Records
	}
	return nil
}

// commit saves records and only then makes them the Manager's, so memory is never ahead of disk.
func (m *Manager) commit(records []record) error {
	if slices.Equal(records, m.records) {
		return nil
	}
	data, err := json.Marshal(document{journalVersion, m.options.BootID, records})
	if err == nil {
		err = m.journal.Save(data)
	}
	if err != nil {
		return fmt.Errorf("save the MIG records: %w", err)
	}
	m.records = records
	return nil
}

// put commits a record in place of the one at its start.
func (m *Manager) put(r record) error {
	records := append(m.others(r), r)
	slices.SortStableFunc(records, func(a, b record) int { return a.Start - b.Start })
	return m.commit(records)
}

func (m *Manager) forget(r record) error { return m.commit(m.others(r)) }

func (m *Manager) others(r record) []record {
	return slices.DeleteFunc(slices.Clone(m.records), func(other record) bool {
		if r.State == Lost || other.State == Lost {
			return other.Owner == r.Owner
		}
		return other.Start == r.Start
	})
}

// refresh makes the records agree with the hardware, which it does not change.
func (m *Manager) refresh() error {
	partitions, err := m.hardware.Partitions()
	if err != nil {
		return fmt.Errorf("list MIG instances: %w", err)
	}
	var records []record
	for _, r := range m.records {
		i := slices.IndexFunc(partitions, func(p Partition) bool { return m.isOurs(r, p) })
		switch {
		case i >= 0:
			r.Partition = partitions[i]
			r.Marked = mark(m.marks.of(r.GPUInstance))
			partitions = slices.Delete(partitions, i, i+1)
		case r.State == Active || r.State == Lost:
			r.State = Lost
		default:
			continue
		}
		records = append(records, r)
	}
	if err := m.commit(records); err != nil {
		return err
	}
	mark(string(m.marks))
	m.foreign = partitions
	return nil
}

// isOurs compares all that is known of an instance, because the driver reuses ids and UUIDs.
func (m *Manager) isOurs(r record, p Partition) bool {
	switch {
	case r.State == Lost || r.ProfileID != p.ProfileID || r.Start != p.Start:
		return false
	case r.GPUInstance != unknownID && r.GPUInstance != p.GPUInstance:
		return false
	case r.Marked && m.marks.lacks(p.GPUInstance):
		return r.State == Creating && p.UUID == "" // we crashed before we could mark it
	case p.UUID == "" || p.UUID == r.UUID:
		return true
	case r.State == Creating:
		// No job has been told of it yet, so a process on it shows that it is somebody else's.
		processes, err := m.hardware.InstanceProcesses(p.UUID)
		return err != nil || len(processes) == 0
	default:
		return false
	}
}

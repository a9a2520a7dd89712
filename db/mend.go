package db

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"
)

// mendPause comes after a repair that failed or did not help, as on a full disk.
const mendPause = 5 * time.Minute

// Repair tells of one attempt to mend the database.
type Repair struct {
	Damage error  // how the damage showed
	KeptAs string // the damaged file
	Runs   int    // how many were saved from it
	Err    error  // why the attempt failed; the damaged file then stays in use
}

type mender struct {
	report    func(Repair)
	notBefore time.Time // guarded by DB.mu
}

// OpenMending is Open for the database's one owner. Whenever a page or a row turns out to be damaged,
// now or later, every sound row is copied to a new file and the call that met the damage is made
// again. Other calls wait meanwhile. report must not use the database.
func OpenMending(path string, report func(Repair)) (*DB, error) {
	d := &DB{path: path, mender: &mender{report: report}}
	err := d.connect(context.Background())
	if IsDamaged(err) {
		err = d.mend(err)
	}
	if err != nil {
		return nil, fmt.Errorf("open the database %s: %w", path, err)
	}
	return d, nil
}

// use makes one call on the connections, and if that meets damage, mends it and calls again.
func (d *DB) use(call func() error) error {
	repairs, err := d.try(call)
	if !IsDamaged(err) || d.mender == nil || !d.mendOnce(repairs, err) {
		return err
	}
	_, err = d.try(call)
	if IsDamaged(err) {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.mender.notBefore = time.Now().Add(mendPause)
	}
	return err
}

func (d *DB) try(call func() error) (repairs int, err error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if d.broken != nil {
		return d.repairs, d.broken
	}
	return d.repairs, call()
}

// mendOnce tells whether the database has been mended since a caller met damage, by it or by another.
func (d *DB) mendOnce(repairsBefore int, damage error) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.repairs == repairsBefore && !d.closed && time.Now().After(d.mender.notBefore) {
		_ = d.disconnect() // its checkpoint may meet the damage too
		if err := d.mend(damage); err != nil {
			d.mender.notBefore = time.Now().Add(mendPause)
			d.broken = nil
			if d.connect(context.Background()) != nil {
				d.broken = damage
			}
		}
	}
	return d.repairs > repairsBefore
}

// mend replaces the file, which must not be connected, and connects to the new one.
func (d *DB) mend(damage error) error {
	repair := Repair{Damage: damage, KeptAs: unusedName(d.path + ".damaged-")}
	repair.Runs, repair.Err = rebuild(d.path, repair.KeptAs)
	if repair.Err == nil {
		repair.Err = d.connect(context.Background())
	}
	d.mender.report(repair)
	if repair.Err != nil {
		return errors.Join(damage, repair.Err)
	}
	d.repairs++
	d.broken = nil
	return nil
}

// unusedName ends in the time, in Unix seconds.
func unusedName(prefix string) string {
	for seconds := time.Now().Unix(); ; seconds++ {
		name := fmt.Sprint(prefix, seconds)
		if _, err := os.Lstat(name); err != nil {
			return name
		}
	}
}

// rebuild leaves the damaged file in its place until the new one is complete.
func rebuild(path, keepAs string) (runs int, err error) {
	draft := path + ".mending"
	removeDraft := func(file, _ string) error { return os.Remove(file) }
	if err := forEachFile(draft, removeDraft); err != nil { // an agent was killed while it wrote this
		return 0, err
	}
	defer func() { err = errors.Join(err, forEachFile(draft, removeDraft)) }()
	fresh, err := Open(draft)
	if err != nil {
		return 0, err
	}
	runs, err = fresh.salvage(context.Background(), path)
	if err == nil { // Close would not tell of a disk that is too full for this
		_, err = fresh.writer.Exec(`PRAGMA wal_checkpoint(TRUNCATE)`)
	}
	if err = errors.Join(err, fresh.Close()); err != nil {
		return 0, err
	}
	if err := forEachFile(path, func(file, suffix string) error { return os.Rename(file, keepAs+suffix) }); err != nil {
		return 0, err
	}
	return runs, os.Rename(draft, path)
}

// forEachFile acts on those of a database's files that exist, the main one last.
func forEachFile(path string, act func(file, suffix string) error) error {
	for _, suffix := range []string{"-wal", "-shm", ""} {
		if err := act(path+suffix, suffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

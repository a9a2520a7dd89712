package db

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/mattn/go-sqlite3"
	"golang.org/x/sys/unix"
)

// networkFilesystems names statfs types. On these, SQLite's locks and shared memory hold on one host at best.
var networkFilesystems = map[uint32]string{
	unix.NFS_SUPER_MAGIC:  "NFS",
	unix.SMB_SUPER_MAGIC:  "SMB",
	unix.SMB2_SUPER_MAGIC: "SMB",
	unix.CIFS_SUPER_MAGIC: "SMB",
	unix.CEPH_SUPER_MAGIC: "CephFS",
	unix.AFS_SUPER_MAGIC:  "AFS",
	unix.AFS_FS_MAGIC:     "AFS",
	0x0bd00bd0:            "Lustre",
	0x47504653:            "GPFS",
	0x19830326:            "BeeGFS",
	0xaad7aaea:            "PanFS",
	0x18031977:            "WekaFS",
}

var statfs = unix.Statfs // replaced in tests

// CheckLocal refuses a folder on a network filesystem. The folder need not exist yet.
func CheckLocal(dir string) error {
	var info unix.Statfs_t
	err := statfs(dir, &info)
	if parent := filepath.Dir(dir); errors.Is(err, fs.ErrNotExist) && parent != dir {
		return CheckLocal(parent)
	}
	if err != nil {
		return fmt.Errorf("find the filesystem of %s: %w", dir, err)
	}
	if name, found := networkFilesystems[uint32(info.Type)]; found {
		return fmt.Errorf("%s is on %s, where SQLite can be corrupted: set state_dir to a folder on the node's own disk "+
			"(reports reach other hosts through Slurm's accounting)", dir, name)
	}
	return nil
}

var errDamagedRow = errors.New("a row is damaged")

// IsDamaged tells whether an error means that the file or a row is corrupt, or that the file is no database.
func IsDamaged(err error) bool {
	cause, ok := errors.AsType[sqlite3.Error](err)
	return errors.Is(err, errDamagedRow) || ok && (cause.Code == sqlite3.ErrCorrupt || cause.Code == sqlite3.ErrNotADB)
}

// asDamage is for an error in reading the schema or its version, or in creating the first tables.
// Unless the disk or a lock is at fault, the rows that give those are damaged. A file whose mode we
// have just set is read-only because its header says so.
func asDamage(err error) error {
	cause, ok := errors.AsType[sqlite3.Error](err)
	if err == nil || ok && cause.Code != sqlite3.ErrError && int(cause.ExtendedCode) != int(sqlite3.ErrReadonly) {
		return err
	}
	return fmt.Errorf("%w: %w", errDamagedRow, err)
}

// explainDamage adds the cure to an error that says the file is damaged.
func explainDamage(err error) error {
	if IsDamaged(err) {
		return fmt.Errorf("%w: move it away, with its -wal and -shm files, to start with no history", err)
	}
	return err
}

package outbox

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"cotenant/db"
)

// Where nodes cannot reach slurmdbd, a host that can runs Export on each of them, passes the lines
// to Deliver, and hands the receipts to Acknowledge. Any step can be repeated or cut short.

const maxLineBytes = 1 << 20

// receipt says that an entry's part was read back from slurmdbd.
type receipt struct {
	Delivered int64  `json:"delivered"` // the entry's ID
	Node      string `json:"node"`
	JobID     uint32 `json:"job_id"`
	// Review says that slurmctld may still erase the part.
	Review bool `json:"review,omitempty"`
}

// Export writes the outbox as one JSON object a line. A delivered entry is written only when it is due for review.
func Export(ctx context.Context, store *db.DB, out io.Writer) error {
	encoder := json.NewEncoder(out)
	return eachEntry(ctx, store, func(entry db.Entry) error {
		if entry.Delivered && time.Now().Before(entry.Due) {
			return nil
		}
		return encoder.Encode(entry)
	})
}

func eachEntry(ctx context.Context, store *db.DB, visit func(db.Entry) error) error {
	for last := int64(0); ; {
		entries, err := store.EntriesAfter(ctx, last, batchSize)
		if err != nil || len(entries) == 0 {
			return err
		}
		for _, entry := range entries {
			if err := visit(entry); err != nil {
				return err
			}
			last = entry.ID
		}
	}
}

// Deliver writes exported entries to a field of the ledger, and a receipt for each that it reads
// back. It tells complain about the others, and fails if one needs more than patience.
func Deliver(ctx context.Context, ledger Ledger, field string, in io.Reader, receipts io.Writer, complain func(string)) error {
	delivery := delivery{courier: courier{ledger, field}, receipts: json.NewEncoder(receipts), complain: complain}
	var batch []db.Entry
	err := readLines(in, func(number int, line []byte) error {
		var entry db.Entry
		if json.Unmarshal(line, &entry) != nil || entry.ID == 0 || entry.Run.End == nil || entry.Run.Node == "" {
			delivery.faults++
			complain(fmt.Sprintf("line %d is not from `cotenantd outbox export`: %.60q", number, line))
			return nil
		}
		batch = append(batch, entry)
		if len(batch) < batchSize {
			return nil
		}
		defer func() { batch = nil }()
		return delivery.send(ctx, batch)
	})
	if err == nil {
		err = delivery.send(ctx, batch)
	}
	if err == nil && delivery.faults > 0 {
		err = fmt.Errorf("%d of the entries could not be delivered", delivery.faults)
	}
	return err
}

type delivery struct {
	courier
	receipts *json.Encoder
	complain func(string)
	faults   int
}

func (d *delivery) send(ctx context.Context, entries []db.Entry) error {
	safe := d.safeFromRestarts(ctx, entries)
	for _, readingBack := range []bool{false, true} {
		outcomes, err := d.advance(ctx, runsOf(entries))
		if err != nil {
			return err
		}
		var unconfirmed []db.Entry
		for i, entry := range entries {
			if outcomes[i].verdict == written && !readingBack {
				unconfirmed = append(unconfirmed, entry)
			} else if err := d.report(entry, outcomes[i], !readingBack && safe[i]); err != nil {
				return err
			}
		}
		entries = unconfirmed
	}
	return nil
}

// safeFromRestarts tells which entries need no further review. It asks slurmctld only if one has been delivered before.
func (d *delivery) safeFromRestarts(ctx context.Context, entries []db.Entry) []bool {
	var known memory
	if slurmctld, reviews := d.ledger.(controller); reviews && slices.ContainsFunc(entries, func(entry db.Entry) bool { return entry.Delivered }) {
		known, _ = askMemory(ctx, slurmctld, time.Now()) // With no answer, they are reviewed again.
	}
	return known.forgotten(ctx, entries)
}

func (d *delivery) report(entry db.Entry, result outcome, safe bool) error {
	switch result.verdict {
	case present:
		_, reviews := d.ledger.(controller)
		return d.receipts.Encode(receipt{Delivered: entry.ID, Node: entry.Run.Node, JobID: entry.Run.JobID, Review: reviews && !safe})
	case written:
		result.problem = "written, but not yet read back"
	case failed, blocked:
		d.faults++
	}
	d.complain(fmt.Sprintf("job %s on %.64q: %s", displayID(entry.Run), entry.Run.Node, result.problem))
	return nil
}

// Acknowledge removes the entries that receipts name, or keeps them for review, and counts them. It skips other nodes' receipts.
func Acknowledge(ctx context.Context, store *db.DB, receipts io.Reader) (removed int, err error) {
	// Read to the end first: in a pipeline, Export is still reading the outbox.
	delivered := map[receipt]bool{}
	readErr := readLines(receipts, func(number int, line []byte) error {
		var one receipt
		if json.Unmarshal(line, &one) != nil || one.Delivered == 0 {
			return fmt.Errorf("line %d is not from `cotenantd outbox deliver`: %.60q", number, line)
		}
		delivered[one] = true
		return nil
	})
	err = eachEntry(ctx, store, func(entry db.Entry) error {
		final := receipt{Delivered: entry.ID, Node: entry.Run.Node, JobID: entry.Run.JobID}
		provisional := final
		if provisional.Review = true; delivered[provisional] {
			removed++
			return keepForReview(ctx, store, entry, time.Now())
		}
		if !delivered[final] {
			return nil
		}
		found, err := store.RemoveEntry(ctx, entry.ID, entry.Run.JobID)
		if found {
			removed++
		}
		return err
	})
	return removed, errors.Join(readErr, err)
}

// readLines skips blank lines, and what stands before a line's object, such as pdsh's "node: ".
func readLines(in io.Reader, visit func(number int, line []byte) error) error {
	scanner := bufio.NewScanner(in)
	scanner.Buffer(nil, maxLineBytes)
	for number := 1; scanner.Scan(); number++ {
		line := bytes.TrimSpace(scanner.Bytes())
		if len(line) == 0 {
			continue
		}
		if err := visit(number, line[max(bytes.IndexByte(line, '{'), 0):]); err != nil {
			return err
		}
	}
	if err := scanner.Err(); err != nil {
		return fmt.Errorf("read the input (a line may have up to %d bytes): %w", maxLineBytes, err)
	}
	return nil
}

package slurm

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cotenant/agent/share"
)

// legacyGuestGRES stands in for share.GuestGRES before Slurm 23.02, where only a GRES with a plugin opens a device.
const legacyGuestGRES = "nic"

// GuestType is the Type of that GRES. Without one, Slurm does not show which slots are taken.
const GuestType = "idle"

// GuestGRES is the name under which this release of Slurm can count guests.
func (v Version) GuestGRES() string {
	if v.Before(Version{23, 2}) {
		return legacyGuestGRES
	}
	return share.GuestGRES
}

// GuestFlags ends a guest's line in gres.conf, for the release whose GuestGRES is given. From 23.02, it keeps
// Slurm from giving the slots to a job that takes a whole node, to which they would open every GPU.
func GuestFlags(gres string) string {
	if gres == legacyGuestGRES {
		return ""
	}
	return " Flags=explicit"
}

// GuestSlot is a GPU's entry in the GRES that counts guests. The zero value says that it has none.
type GuestSlot struct {
	GRES  string
	Index int // in the node's list of that GRES
}

var (
	guestDeviceLine = regexp.MustCompile(`Gres Name=(guest|nic) Type=\S+ Count=\d+ .*?File=(\S+)`)
	guestHolding    = regexp.MustCompile(`^(guest|nic)(?::\(null\)|:[^(]*)?:\d+\(IDX:([\d,-]+)\)$`)
)

// readGuestSlots passes over entries whose file is no GPU's, as a real network card's is not.
func readGuestSlots(text string, devices []Device) error {
	next := map[string]int{}
	for _, line := range guestDeviceLine.FindAllStringSubmatch(text, -1) {
		files, err := deviceFiles(line[2])
		if err != nil {
			return fmt.Errorf("slurmd -G: %w", err)
		}
		for _, file := range files {
			if at := slices.IndexFunc(devices, func(d Device) bool { return d.File == file }); at >= 0 {
				devices[at].Guest, devices[at].Counts[share.GuestGRES] = GuestSlot{line[1], next[line[1]]}, 1
			}
			next[line[1]]++
		}
	}
	return nil
}

// parseGuestSlots reads "guest:2(IDX:0-1)" among other GRES.
func parseGuestSlots(list string) (slots []GuestSlot) {
	for _, entry := range splitOutside(list, '(', ')') {
		if match := guestHolding.FindStringSubmatch(entry); match != nil {
			for _, index := range ParseCPUs(match[2]) {
				slots = append(slots, GuestSlot{match[1], index})
			}
		}
	}
	return slots
}

// GuestGRES is the name under which a node that takes guests counts them.
func (n Node) GuestGRES() string {
	if strings.Contains(","+n.GRES, ","+share.GuestGRES+":") {
		return share.GuestGRES
	}
	return legacyGuestGRES
}

// GuestSlotsTaken lists the node's slots that jobs hold.
func (n Node) GuestSlotsTaken() []GuestSlot { return parseGuestSlots(n.GRESUsed) }

// Route is the way on for a guest that is back in the queue.
type Route struct {
	GRES string
	// Slots is how many it asks for. Slurm gives a node's first free ones, so more than one reach a later GPU.
	Slots    int
	Avoid    []string // nodes
	Steering Steering // is left out of the job's marks if it names no node
}

var steerMark = regexp.MustCompile(` ?\[cotenant-steer: [^\]]*\]`)

// Changes puts a pending guest on the route, in place of any earlier one.
func (r Route) Changes(job Job) []string {
	excluded := strings.Trim(job.Excluded+","+strings.Join(r.Avoid, ","), ",")
	var changes []string
	if len(r.Avoid) > 0 || job.Marks.Steering != nil {
		changes = append(changes, "ExcNodeList="+excluded)
	}
	if r.Steering.Node != "" {
		r.Steering.Own, r.Steering.sum = job.Excluded, sumOf(excluded)
		changes = append(changes, "AdminComment="+strings.TrimSpace(steerMark.ReplaceAllString(job.AdminComment, "")+" "+r.Steering.mark()))
	}
	var entries []string
	resized := false
	for _, parts := range job.requestParts() {
		if count := fmt.Sprint(r.Slots); parts[0] == r.GRES && parts[len(parts)-1] != count {
			parts, resized = []string{r.GRES, count}, true
		}
		entries = append(entries, strings.Join(parts, ":"))
	}
	if resized {
		changes = append(changes, "Gres="+strings.Join(entries, ","))
	}
	return changes
}

// Unroute takes a pending guest off its route, and leaves no mark of it. It is empty if there is nothing to undo.
func Unroute(job Job, gres string) []string {
	changes := Route{GRES: gres, Slots: 1}.Changes(job)
	if job.Marks.Steering != nil {
		changes = append(changes, "AdminComment="+strings.TrimSpace(steerMark.ReplaceAllString(job.AdminComment, "")))
	}
	return changes
}

// RoutedGuests lists the pending guests that bear the mark of a route.
func (c Client) RoutedGuests(ctx context.Context) (guests []Queued, err error) {
	err = c.eachRow(ctx, queuedColumns, []string{"--states=PENDING"}, func(row fields) error {
		queued, err := row.queued()
		if job := (Listed{Queued: queued}); job.Marks.Steering != nil && job.IsGuest() {
			guests = append(guests, queued)
		}
		return err
	})
	return guests, err
}

// Hold keeps a pending job from starting until its owner releases it.
func (c Client) Hold(ctx context.Context, job Job) error {
	_, err := c.run(ctx, "scontrol", "uhold", job.DisplayID)
	return err
}

// CountsGuests tells whether an item of a node's Gres= is the guests' slots.
func (e GRESEntry) CountsGuests() bool {
	return e.Name == share.GuestGRES || e.Name == legacyGuestGRES && strings.EqualFold(e.Type, GuestType)
}

// GuestSlots is the item of Gres= that counts guests. It is the zero value for a node that takes none.
func GuestSlots(entries []GRESEntry) GRESEntry {
	if at := slices.IndexFunc(entries, GRESEntry.CountsGuests); at >= 0 {
		return entries[at]
	}
	return GRESEntry{}
}

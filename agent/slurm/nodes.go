package slurm

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"cotenant/agent/share"
)

// extraKey is ours in the JSON object that a node's Extra field holds.
const extraKey = "cotenant"

// Node is what slurmctld says of a node.
type Node struct {
	Name           string
	Partitions     []string
	Usable         bool // it can be given jobs
	CPUs, Threads  int  // Threads is how many of these CPUs make a core
	FreeCPUs       int
	MemoryMiB      int
	FreeMemoryMiB  int
	Features       string
	GRES, GRESUsed string
	Offer          *share.Offer // nil if its agent has published nothing

	// SetAside says that most jobs could not start on it now: it is reserved, kept for a job that
	// backfill has planned, one user's or one label's, or switched off.
	SetAside                bool
	Sockets, CoresPerSocket int
	// IDsPerCore is how many numbers a core has in a job's CPU_IDs. Those count threads even where CPUs are cores.
	IDsPerCore int

	State       string
	Owner       string // the user who has it to themselves, if any
	SharesTaken *int   // the shards and mps that jobs hold; nil unless Slurm tracks them

	extra, comment string
}

// Cores is the number of cores that the node offers.
func (n Node) Cores() int { return n.CPUs / max(n.Threads, 1) }

var (
	nodeStates  = regexp.MustCompile(`DOWN|DRAIN|FAIL|MAINT|NOT_RESPONDING|INVALID|UNKNOWN|FUTURE`)
	asideStates = regexp.MustCompile(`RESERVED|PLANNED|POWER|REBOOT`)
)

// Nodes describes the named nodes, or all of them, in one call.
func (c Client) Nodes(ctx context.Context, names ...string) ([]Node, error) {
	args := []string{"--local", "--details", "--all", "show", "node"}
	if len(names) > 0 {
		args = append(args, strings.Join(names, ","))
	}
	text, err := c.run(ctx, "scontrol", args...)
	return parseNodes(text), err
}

// Node describes one node.
func (c Client) Node(ctx context.Context, name string) (Node, error) {
	nodes, err := c.Nodes(ctx, name)
	if err != nil {
		return Node{}, err
	}
	if len(nodes) != 1 {
		return Node{}, fmt.Errorf("scontrol showed %d nodes named %s", len(nodes), name)
	}
	return nodes[0], nil
}

func parseNodes(text string) []Node {
	var nodes []Node
	for _, record := range strings.Split("\n"+text, "\nNodeName=")[1:] {
		f := wordsOf("NodeName=" + record)
		node := Node{
			Name: f["NodeName"], Partitions: splitOutside(f["Partitions"], '[', ']'), Usable: !nodeStates.MatchString(f["State"]),
			CPUs: f.number("CPUEfctv"), Threads: f.number("ThreadsPerCore"), MemoryMiB: f.number("RealMemory") - f.number("MemSpecLimit"),
			Features: f["ActiveFeatures"], GRES: f["Gres"], GRESUsed: f["GresUsed"],
			State: f["State"], SharesTaken: sharesTaken(f["CfgTRES"], f["AllocTRES"]),
			extra: lineOf(record, "Extra"), comment: lineOf(record, "Comment"),
		}
		node.Sockets, node.CoresPerSocket, node.IDsPerCore = f.number("Sockets"), f.number("CoresPerSocket"), node.Threads
		isSet := func(key string) bool { return f[key] != "" && f[key] != "N/A" }
		node.SetAside = asideStates.MatchString(f["State"]) || isSet("Owner") || isSet("MCS_label")
		if isSet("Owner") {
			node.Owner, _, _ = strings.Cut(f["Owner"], "(")
		}
		if f.number("CPUTot") <= f.number("Sockets")*f.number("CoresPerSocket") {
			node.Threads = 1 // the site counts cores, not threads, as CPUs
		}
		node.FreeCPUs, node.FreeMemoryMiB = node.CPUs-f.number("CPUAlloc"), node.MemoryMiB-f.number("AllocMem")
		node.Offer = offerIn(node.extra)
		nodes = append(nodes, node)
	}
	return nodes
}

// lineOf returns a field of free text that has a line of its own.
func lineOf(record, key string) string {
	_, rest, _ := strings.Cut(record, "\n   "+key+"=")
	line, _, _ := strings.Cut(rest, "\n")
	return strings.TrimPrefix(strings.TrimSpace(line), "(null)")
}

// Nudge makes slurmctld schedule soon, which it does after any change to a node, and not when a job's start
// time passes. It writes a node's comment back as it is.
func (c Client) Nudge(ctx context.Context, name string) error {
	node, err := c.Node(ctx, name)
	if err == nil {
		_, err = c.run(ctx, "scontrol", "update", "NodeName="+name, "Comment="+node.comment)
	}
	return err
}

// ParseCPUs reads a list such as "0-3,8". It is nil for one that cannot be read.
func ParseCPUs(list string) []int {
	numbers, _ := parseNumbers(list)
	return numbers
}

// ErrExtraTaken means that a node's Extra holds a site's own text, which is never replaced.
var ErrExtraTaken = errors.New("the node's Extra field holds other text than a JSON object")

// Publish puts an offer into the node's Extra field, beside any keys that the site keeps there.
func (c Client) Publish(ctx context.Context, name string, offer share.Offer) error {
	old, err := c.extraOf(ctx, name)
	if err != nil {
		return err
	}
	extra, err := withOffer(old, offer)
	if err != nil || extra == old {
		return err
	}
	_, err = c.run(ctx, "scontrol", "update", "NodeName="+name, "Extra="+extra)
	return err
}

// MarkAgentDown sets or clears that mark in the node's offer, if it has one.
func (c Client) MarkAgentDown(ctx context.Context, name string, down bool) error {
	extra, err := c.extraOf(ctx, name)
	if offer := offerIn(extra); offer != nil && offer.AgentDown != down {
		offer.AgentDown = down
		return c.Publish(ctx, name, *offer)
	}
	return err
}

func offerIn(extra string) *share.Offer {
	var object map[string]*share.Offer
	_ = json.Unmarshal([]byte(extra), &object) // a site's own keys do not decode, and are passed over
	return object[extraKey]
}

// extraOf asks sinfo, which fetches one node where scontrol fetches them all, but shows none that is in no partition.
func (c Client) extraOf(ctx context.Context, name string) (string, error) {
	end := "~" + rand.Text()[:12] // a digit first would be read as a width
	text, err := c.run(ctx, "sinfo", "--local", "--noheader", "--all", "--Node", "--nodes="+name, "--Format=Extra:"+end)
	if IsAway(err) {
		return "", err
	}
	if extra, _, shown := strings.Cut(text, end); shown {
		return strings.TrimPrefix(strings.TrimSpace(extra), "(null)"), nil
	}
	node, err := c.Node(ctx, name)
	return node.extra, err
}

func withOffer(extra string, offer share.Offer) (string, error) {
	object := map[string]json.RawMessage{}
	if extra != "" && (json.Unmarshal([]byte(extra), &object) != nil || object == nil) {
		return "", ErrExtraTaken
	}
	var err error
	if object[extraKey], err = json.Marshal(offer); err != nil {
		return "", err
	}
	text, err := json.Marshal(object)
	return string(text), err
}

var configuredGRES = regexp.MustCompile(`^(gpu|shard|mps)(?::([^:(]+))?:(\d+)([KkMm]?)(?:\(.*\))?$`)

// Counts sums one kind of the node's GRES by Type.
func (n Node) Counts(gres string) map[string]int {
	counts := map[string]int{}
	for _, entry := range splitOutside(n.GRES, '(', ')') {
		if match := configuredGRES.FindStringSubmatch(entry); match != nil && match[1] == gres {
			count, _ := strconv.Atoi(match[3])
			counts[match[2]] += count << map[string]int{"k": 10, "m": 20}[strings.ToLower(match[4])]
		}
	}
	return counts
}

package slurm

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// ConfNode is a NodeName line of slurm.conf. Its nodes are alike.
type ConfNode struct {
	Line     ConfLine // as written
	Settings ConfLine // the line, with what NodeName=DEFAULT gave before it
	Names    []string
	GRES     []GRESEntry
}

// GRESEntry is one item of a node's Gres=.
type GRESEntry struct {
	Name, Type string
	Count      int
	Text       string
}

// ConfPartition is a PartitionName line, with what PartitionName=DEFAULT gave before it.
type ConfPartition struct {
	ConfLine
	Name  string
	Nodes []string
}

// ConfGRES is a line of gres.conf.
type ConfGRES struct {
	ConfLine
	Nodes []string // nil if the line is for every node that reads the file
	Name  string   // in lower case; empty on a line that only sets AutoDetect
	Files []string
}

// withDefaults visits the lines of one kind, other than DEFAULT, each with the defaults in force there.
func (c *Conf) withDefaults(kind string, visit func(line, settings ConfLine) error) error {
	var defaults ConfLine
	for _, line := range c.Lines {
		if !line.Is(kind) {
			continue
		}
		settings := line
		settings.Pairs = slices.Concat(line.Pairs[:1], defaults.Pairs, line.Pairs[1:])
		if strings.EqualFold(line.Get(kind), "DEFAULT") {
			for _, pair := range line.Pairs[1:] {
				defaults = defaults.With(pair.Key, pair.Value)
			}
		} else if err := visit(line, settings); err != nil {
			return fmt.Errorf("%s: %w", line.Place(), err)
		}
	}
	return nil
}

func (c *Conf) readNodes() error {
	total := 0
	return c.withDefaults("NodeName", func(line, settings ConfLine) error {
		if list := line.Get("NodeName"); strings.Contains(list, "=") {
			return fmt.Errorf("%+.60q is no list of nodes: look for a no-break space, or a quote out of place", list)
		}
		names, err := ExpandHosts(line.Get("NodeName"))
		if err != nil {
			return err
		}
		total += len(names)
		if total > maxListItems {
			return fmt.Errorf("more than %d nodes", maxListItems)
		}
		gres, err := parseGRESList(settings.Get("Gres"))
		c.Nodes = append(c.Nodes, ConfNode{Line: line, Settings: settings, Names: names, GRES: gres})
		return err
	})
}

var gresCountForm = regexp.MustCompile(`(?i)^(\d+)([kmgtp]?)$`)

// parseGRESList reads name[:type][:no_consume][:count]. A type may be all digits, as in gpu:4090:2.
func parseGRESList(list string) ([]GRESEntry, error) {
	var entries []GRESEntry
	for _, text := range splitOutside(list, '(', ')') {
		withoutSockets, _, _ := strings.Cut(text, "(")
		parts := slices.DeleteFunc(strings.Split(withoutSockets, ":"), func(part string) bool { return strings.EqualFold(part, "no_consume") })
		if len(parts) == 0 {
			parts = []string{""}
		}
		entry := GRESEntry{Name: strings.ToLower(parts[0]), Count: 1, Text: text}
		if match := gresCountForm.FindStringSubmatch(parts[len(parts)-1]); match != nil && len(parts) > 1 {
			count, _ := strconv.ParseFloat(match[1], 64)
			unit := 1 << (10 * strings.Index(" kmgtp", cmp.Or(strings.ToLower(match[2]), " ")))
			entry.Count, parts = int(min(count*float64(unit), maxCount)), parts[:len(parts)-1]
		}
		if entry.Name == "" || len(parts) > 2 {
			return nil, fmt.Errorf("%.60q in Gres= is not NAME[:TYPE]:COUNT", text)
		}
		if len(parts) == 2 {
			entry.Type = parts[1]
		}
		entries = append(entries, entry)
	}
	return entries, nil
}

// IsFixedMIG tells whether the entry stands for MIG instances that the site made by hand.
func (e GRESEntry) IsFixedMIG() bool { return e.Name == "gpu" && fixedMIGType.MatchString(e.Type) }

var fixedMIGType = regexp.MustCompile(`(?i)\dg\.\d+gb`)

// Count sums the GRES with any of these names.
func (n ConfNode) Count(names ...string) int {
	count := 0
	for _, entry := range n.GRES {
		if slices.Contains(names, entry.Name) {
			count += entry.Count
		}
	}
	return count
}

// Shape is the node's sockets and the cores in each, or zeros if the line leaves them to Slurm.
func (n ConfNode) Shape() (sockets, cores int) {
	number := func(keys ...string) int {
		value, _ := strconv.ParseUint(n.Settings.Get(keys...), 10, 12)
		return int(value)
	}
	sockets, cores = number("Sockets"), number("CoresPerSocket")
	if perBoard := number("SocketsPerBoard"); perBoard > 0 {
		sockets = perBoard * max(number("Boards"), 1)
	}
	if sockets == 0 && cores > 0 {
		sockets = number("CPUs", "Procs") / cores / max(number("ThreadsPerCore"), 1)
	}
	if sockets == 0 || cores == 0 {
		return 0, 0
	}
	return sockets, cores
}

// CoversSockets tells whether a Cores= list is whole sockets of this node, as Slurm requires.
// It is true where the node's shape is unknown.
func (n ConfNode) CoversSockets(list string) bool {
	sockets, cores := n.Shape()
	if sockets == 0 {
		return true
	}
	listed, err := parseNumbers(strings.Trim(list, "[]"))
	slices.Sort(listed)
	perSocket := map[int]int{}
	for _, core := range slices.Compact(listed) {
		perSocket[core/cores]++
	}
	for socket, count := range perSocket {
		if socket >= sockets || count != cores {
			return false
		}
	}
	return err == nil
}

// Node finds the line that declares a node.
func (c *Conf) Node(name string) (ConfNode, bool) {
	at := slices.IndexFunc(c.Nodes, func(node ConfNode) bool { return slices.Contains(node.Names, name) })
	if at < 0 {
		return ConfNode{}, false
	}
	return c.Nodes[at], true
}

// NodeOn is the first node that runs on a host, or "".
func (c *Conf) NodeOn(host string) string {
	for _, node := range c.Nodes {
		hosts, _ := ExpandHosts(node.Settings.Get("NodeHostname"))
		for i, name := range node.Names {
			own := name
			if len(hosts) > 0 {
				own = hosts[min(i, len(hosts)-1)]
			}
			if sameHost(own, host) {
				return name
			}
		}
	}
	return ""
}

func (c *Conf) readPartitions() error {
	sets, err := c.nodeSets()
	if err != nil {
		return err
	}
	return c.withDefaults("PartitionName", func(_, settings ConfLine) error {
		names, err := ExpandHosts(strings.ReplaceAll(settings.Get("Nodes"), " ", ""))
		partition := ConfPartition{ConfLine: settings, Name: settings.Get("PartitionName")}
		for _, name := range names {
			if members, isSet := sets[strings.ToLower(name)]; isSet {
				partition.Nodes = append(partition.Nodes, members...)
			} else {
				partition.Nodes = append(partition.Nodes, name)
			}
		}
		c.Partitions = append(c.Partitions, partition)
		return err
	})
}

// nodeSets are the names that stand for several nodes: ALL, and each NodeSet.
func (c *Conf) nodeSets() (map[string][]string, error) {
	sets := map[string][]string{}
	for _, node := range c.Nodes {
		sets["all"] = append(sets["all"], node.Names...)
	}
	for _, line := range c.Lines {
		if !line.Is("NodeSet") {
			continue
		}
		members, err := ExpandHosts(line.Get("Nodes"))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", line.Place(), err)
		}
		if HasFold(members, "ALL") {
			members = slices.Clone(sets["all"])
		}
		for _, node := range c.Nodes {
			if feature := line.Get("Feature"); feature != "" && HasFold(strings.Split(node.Settings.Get("Feature", "Features"), ","), feature) {
				members = append(members, node.Names...)
			}
		}
		sets[strings.ToLower(line.Get("NodeSet"))] = members
	}
	return sets, nil
}

func (c *Conf) readGRES() error {
	for _, line := range c.GRES.Lines {
		nodes, nodesErr := ExpandHosts(line.Get("NodeName"))
		files, filesErr := ExpandHosts(line.Get("File", "Files"))
		if err := cmp.Or(nodesErr, filesErr); err != nil {
			return fmt.Errorf("%s: %w", line.Place(), err)
		}
		if line.Get("Name", "AutoDetect") == "" {
			return fmt.Errorf("%s has neither Name= nor AutoDetect=: is a backslash missing from the line before, or a quote out of place?", line.Place())
		}
		c.GRESLines = append(c.GRESLines, ConfGRES{ConfLine: line, Nodes: nodes, Name: strings.ToLower(line.Get("Name")), Files: files})
	}
	return nil
}

// IsFor tells whether the line applies to a node.
func (g ConfGRES) IsFor(node string) bool { return g.Nodes == nil || slices.Contains(g.Nodes, node) }

// AutoDetect is how Slurm finds a node's GPUs, in lower case: "nvml", say, or "" if it does not.
func (c *Conf) AutoDetect(node string) string {
	method := c.GRES.Get("AutoDetect")
	for _, line := range c.GRESLines {
		if slices.Contains(line.Nodes, node) {
			method = cmp.Or(line.Get("AutoDetect"), method)
		}
	}
	return strings.TrimPrefix(strings.ToLower(method), "off")
}

// JoinHosts writes names as a host list that expands to them in the same order.
func JoinHosts(names []string) string {
	var parts []string
	for len(names) > 0 {
		prefix := strings.TrimRight(names[0], "0123456789")
		digits := names[0][len(prefix):]
		first, err := strconv.ParseUint(digits, 10, 30)
		run := 1
		for err == nil && run < len(names) && names[run] == fmt.Sprintf("%s%0*d", prefix, len(digits), int(first)+run) {
			run++
		}
		if run == 1 {
			parts = append(parts, names[0])
		} else {
			parts = append(parts, fmt.Sprintf("%s[%s-%s]", prefix, digits, names[run-1][len(prefix):]))
		}
		names = names[run:]
	}
	return strings.Join(parts, ",")
}

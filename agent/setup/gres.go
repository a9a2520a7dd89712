package setup

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cotenant/agent/slurm"
)

const (
	typeReason  = "Each GPU gets a Type=, and those in MIG mode one of their own."
	shardReason = "Shards are the parts of a GPU that Slurm hands out."
)

// card is a GPU as Slurm is to know it.
type card struct {
	GPU
	gpuType  string
	shards   int
	listed   bool // gres.conf has a line for it
	detected bool // by AutoDetect
}

// misdetected tells whether AutoDetect would list the card's MIG instances, which come and go with jobs.
func (c card) misdetected() bool { return c.detected && c.MIGSlices > 0 }

// group is the requested nodes that one line of slurm.conf declares.
type group struct {
	slurm.ConfNode
	chosen []string
}

func (p *planner) addShards() error {
	groups, err := p.groups()
	if err != nil {
		return err
	}
	var changing []string
	var cards []card
	for _, g := range groups {
		if g.Count("mps") > 0 {
			p.leave("%s keep gres/mps, which cotenant enforces too, though Slurm then shares one GPU a node. "+
				"For shards, take mps out of their Gres= and gres.conf, and run init again.", slurm.JoinHosts(g.chosen))
			continue
		}
		own, err := p.commonCards(g, cards)
		if err != nil {
			return err
		}
		cards = own
		entries := gresEntries(g.GRES, cards)
		differs := !sameEntries(entries, g.GRES)
		entries = p.addGuestSlots(g, cards, entries)
		for _, node := range g.chosen {
			p.gresOf[node] = entries
		}
		if !sameEntries(entries, g.GRES) {
			p.declare(g, entries)
		}
		if differs || slices.ContainsFunc(cards, card.misdetected) {
			changing = append(changing, g.chosen...)
		}
	}
	if len(changing) > 0 {
		p.describe(changing, cards)
	}
	if len(cards) > 0 {
		p.extend("GresTypes", shardReason, "gpu", "shard")
	}
	if len(cards) > 0 && p.Conf.UsesSlurmdbd() {
		p.extend("AccountingStorageTRES", "Accounting records GPUs and shards only if they are listed.", "gres/gpu", "gres/shard")
	}
	if selector := p.Conf.Get("SelectType"); selector != "" && !strings.HasSuffix(strings.ToLower(selector), "cons_tres") {
		p.leave("Shards need SelectType=select/cons_tres, not %s. Read slurm.conf(5) first: some changes of it end all jobs.", selector)
	}
	return nil
}

func (p *planner) groups() ([]group, error) {
	var groups []group
	missing := slices.Clone(p.Nodes)
	for _, node := range p.Conf.Nodes {
		if chosen := among(node.Names, p.Nodes); len(chosen) > 0 {
			groups = append(groups, group{node, chosen})
			missing = without(missing, chosen)
		}
	}
	if len(missing) > 0 {
		return nil, fmt.Errorf("%s has no NodeName line for %.100s: give Slurm's names with --nodes", p.Conf.Path, slurm.JoinHosts(missing))
	}
	return groups, nil
}

func among(names, wanted []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !slices.Contains(wanted, name) })
}

func without(names, unwanted []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(unwanted, name) })
}

// commonCards are those of every node of a group, and of the groups before it.
func (p *planner) commonCards(g group, earlier []card) ([]card, error) {
	for _, node := range g.chosen {
		cards, err := p.cardsOf(g.ConfNode, node)
		if err != nil {
			return nil, err
		}
		same := func(a, b card) bool {
			return a.File == b.File && a.gpuType == b.gpuType && a.shards == b.shards && a.listed == b.listed && a.detected == b.detected
		}
		if earlier != nil && !slices.EqualFunc(cards, earlier, same) {
			return nil, fmt.Errorf("the GRES of %s differ from those of the nodes before it: run init for each kind of node in turn", node)
		}
		earlier = cards
	}
	return earlier, nil
}

// cardsOf keeps the site's types, since its users' scripts name them, and its shard counts.
func (p *planner) cardsOf(node slurm.ConfNode, name string) ([]card, error) {
	lines := slices.DeleteFunc(slices.Clone(p.Conf.GRESLines), func(l slurm.ConfGRES) bool { return !l.IsFor(name) })
	declared, fixedMIG := 0, false
	for _, entry := range node.GRES {
		fixedMIG = fixedMIG || entry.IsFixedMIG()
		if entry.Name == "gpu" && !entry.IsFixedMIG() {
			declared += entry.Count
		}
	}
	detected := p.Conf.AutoDetect(name) != ""
	listsAll := !detected && slices.ContainsFunc(lines, func(l slurm.ConfGRES) bool { return l.Name == "gpu" && l.Files != nil })
	var cards []card
	for _, gpu := range p.Inventory.GPUs {
		line, listed := lineFor(lines, "gpu", gpu)
		if fixedMIG && gpu.MIGSlices > 0 || listsAll && !listed {
			continue // the site partitions it by hand, or keeps it from Slurm
		}
		c := card{GPU: gpu, listed: listed, detected: detected, gpuType: cmp.Or(line.Get("Type"), declaredType(node, gpu))}
		if listed {
			c.File = line.Files[slices.IndexFunc(line.Files, gpu.Is)]
		}
		if gpu.MIGSlices > 0 && !strings.Contains(strings.ToLower(c.gpuType), "mig") {
			c.gpuType += "-mig"
		}
		c.shards = p.shardsFor(node, c)
		cards = append(cards, c)
	}
	if len(cards) == 0 || declared > 0 && declared != len(cards) {
		return nil, fmt.Errorf("%s gives %s %d whole GPUs, but %d of the inventory's %d can be shared: take the inventory on that node, "+
			"and check gres.conf with `slurmd -G`. GPUs with fixed MIG instances are left alone",
			node.Line.Place(), name, declared, len(cards), len(p.Inventory.GPUs))
	}
	return cards, nil
}

func (p *planner) shardsFor(node slurm.ConfNode, c card) int {
	counts := map[string]int{}
	for _, entry := range node.GRES {
		if strings.EqualFold(entry.Type, c.gpuType) {
			counts[entry.Name] += entry.Count
		}
	}
	now := cmp.Or(counts["shard"]/max(counts["gpu"], 1), node.Count("shard")/max(node.Count("gpu"), 1))
	switch {
	case c.MIGSlices == 0:
		return cmp.Or(p.Shards, now, defaultShards)
	case now > 0 && now%c.MIGSlices == 0:
		return now
	default:
		return c.MIGSlices
	}
}

func lineFor(lines []slurm.ConfGRES, name string, gpu GPU) (slurm.ConfGRES, bool) {
	for _, line := range lines {
		if line.Name == name && slices.ContainsFunc(line.Files, gpu.Is) {
			return line, true
		}
	}
	return slurm.ConfGRES{}, false
}

var notInType = regexp.MustCompile(`[^a-z0-9_.-]`)

// declaredType is part of the name that AutoDetect finds, which is how Slurm matches the two.
func declaredType(node slurm.ConfNode, gpu GPU) string {
	detected := notInType.ReplaceAllString(strings.ToLower(gpu.Name), "_")
	whole := slices.DeleteFunc(slices.Clone(node.GRES), func(e slurm.GRESEntry) bool { return e.Name != "gpu" || e.IsFixedMIG() })
	for _, entry := range whole {
		if entry.Type != "" && (len(whole) == 1 || strings.Contains(detected, strings.ToLower(entry.Type))) {
			return entry.Type
		}
	}
	return cmp.Or(strings.TrimPrefix(strings.TrimPrefix(detected, "nvidia_"), "tesla_"), "nvidia")
}

// gresEntries is a node's Gres= with these cards in the place of its whole GPUs and shards.
func gresEntries(old []slurm.GRESEntry, cards []card) []slurm.GRESEntry {
	var entries []slurm.GRESEntry
	count := func(name, gpuType string, more int) {
		at := slices.IndexFunc(entries, func(e slurm.GRESEntry) bool { return e.Name == name && e.Type == gpuType })
		if at < 0 {
			at, entries = len(entries), append(entries, slurm.GRESEntry{Name: name, Type: gpuType})
		}
		entries[at].Count += more
		entries[at].Text = fmt.Sprintf("%s:%s:%d", name, gpuType, entries[at].Count)
	}
	for _, c := range cards {
		count("gpu", c.gpuType, 1)
	}
	for _, c := range cards {
		count("shard", c.gpuType, c.shards)
	}
	for _, entry := range old {
		if entry.IsFixedMIG() || entry.Name != "gpu" && entry.Name != "shard" {
			entries = append(entries, entry)
		}
	}
	return entries
}

func sameEntries(a, b []slurm.GRESEntry) bool {
	words := func(entries []slurm.GRESEntry) []string {
		var words []string
		for _, e := range entries {
			words = append(words, strings.ToLower(fmt.Sprint(e.Name, ":", e.Type, ":", e.Count)))
		}
		return slices.Sorted(slices.Values(words))
	}
	return slices.Equal(words(a), words(b))
}

// declare gives a group's nodes a line of their own in slurm.conf.
func (p *planner) declare(g group, entries []slurm.GRESEntry) {
	var texts, lines []string
	for _, entry := range entries {
		texts = append(texts, entry.Text)
	}
	lines = append(lines, g.lineFor(g.chosen).With("Gres", strings.Join(texts, ",")).String())
	if others := without(g.Names, g.chosen); len(others) > 0 {
		lines = append(lines, g.lineFor(others).String())
	}
	p.replace(g.Line, shardReason, lines...)
}

// lineFor narrows the line to some of its nodes, along with the lists that run parallel to their names.
func (g group) lineFor(names []string) slurm.ConfLine {
	line := g.Line
	if len(names) == len(g.Names) {
		return line
	}
	for _, key := range []string{"NodeName", "NodeHostname", "NodeAddr", "BcastAddr", "Port"} {
		list := line.Get(key)
		if key == "Port" && !strings.HasPrefix(list, "[") {
			list = "[" + list + "]"
		}
		values, _ := slurm.ExpandHosts(list)
		if len(values) < len(g.Names) {
			continue
		}
		var kept []string
		for i, name := range g.Names {
			if slices.Contains(names, name) {
				kept = append(kept, values[i])
			}
		}
		list = slurm.JoinHosts(kept)
		if key == "Port" && len(kept) > 1 {
			list = "[" + strings.Join(kept, ",") + "]"
		}
		line = line.With(key, list)
	}
	return line
}

package setup

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"cotenant/agent/filter"
	"cotenant/agent/internal/billing"
	"cotenant/agent/slurm"
)

const (
	defaultShards = 8
	maxShards     = 100000
)

// Request is what the admin wants.
type Request struct {
	Nodes     []string // all with the inventory's GPUs
	Inventory Inventory
	Shards    int  // for each GPU that is not in MIG mode; 0 keeps what it has
	Observe   bool // only record jobs: no shards and no submit filter
}

// Plan is what a site has yet to do.
type Plan struct {
	Changes []Change `json:"changes"`
	ByHand  []string `json:"by_hand"` // what a patch cannot do safely
	Steps   []string `json:"steps"`
}

type planner struct {
	Site
	Request
	drafts
	settings map[string]slurm.ConfLine // edited lines of slurm.conf, by place: one line may hold several keys
	values   map[string]string         // the keys of slurm.conf that have been set
	byHand   []string
	gresOf   map[string][]slurm.GRESEntry // each node's Gres=, once the patch is applied
}

// Plan compares the site with the request.
func (s Site) Plan(request Request) (Plan, error) {
	if s.Conf.CopiedFromSlurmctld {
		return Plan{}, errors.New("this node is configless, so its files are only copies: run `cotenantd inventory >gpus.json` here, " +
			"and `cotenant init --inventory gpus.json --nodes NODES` on slurmctld's host")
	}
	if request.Shards < 0 || request.Shards > maxShards {
		return Plan{}, fmt.Errorf("--shards=%d must be from 1 to %d", request.Shards, maxShards)
	}
	p := &planner{Site: s, Request: request, settings: map[string]slurm.ConfLine{}, values: map[string]string{}, byHand: []string{}, gresOf: billing.GRESOf(s.Conf.Nodes)}
	for _, hook := range Hooks {
		p.addHook(hook)
	}
	p.addPlugin()
	if !request.Observe {
		if err := p.addShards(); err != nil {
			return Plan{}, err
		}
		p.addGuestSettings()
		p.addFilter()
		p.addBilling()
		p.addMilliGPU()
	}
	changes, err := p.changes()
	return Plan{Changes: changes, ByHand: p.byHand, Steps: p.steps()}, err
}

func (p *planner) leave(format string, args ...any) {
	p.byHand = append(p.byHand, fmt.Sprintf(format, args...))
}

// set gives a key of slurm.conf a value, where the key stands or else at the end.
func (p *planner) set(key, value, reason string) {
	line, found := p.Conf.Setting(key)
	p.values[key] = value
	if !found {
		p.open(p.Conf.Path, reason).addFor(key, line.With(key, value).String())
		return
	}
	p.edit(line, key, value, reason)
}

func (p *planner) setInPartition(name, key, value, reason string) {
	for _, line := range p.Conf.Lines {
		if line.Is("PartitionName") && line.Get("PartitionName") == name {
			p.edit(line, key, value, reason)
		}
	}
}

func (p *planner) edit(line slurm.ConfLine, key, value, reason string) {
	if edited, ok := p.settings[line.Place()]; ok {
		line = edited
	}
	line = line.With(key, value)
	p.settings[line.Place()] = line
	p.replace(line, reason, line.String())
}

func (p *planner) extend(key, reason string, items ...string) {
	list := cmp.Or(p.values[key], p.Conf.Get(key))
	missing := slices.DeleteFunc(items, func(item string) bool {
		return p.Conf.Lists(key, item) || slurm.HasFold(strings.Split(list, ","), item)
	})
	if len(missing) > 0 {
		p.set(key, strings.TrimPrefix(list+","+strings.Join(missing, ","), ","), reason)
	}
}

var shellScript = regexp.MustCompile(`^#!.*\b(ba|da|k|z)?sh\b`)

func (p *planner) addHook(hook Hook) {
	const reason = "The prolog and epilog tell the agent of jobs with a GPU. They always exit 0."
	own, theirs := filepath.Join(p.Home, hook.Name()), p.Conf.Get(string(hook))
	beside := strings.Replace(theirs, "*", "50-cotenant", 1)
	text, _ := slurm.ReadConfText(theirs)
	shared := p.Conf.Get("Prolog") == p.Conf.Get("Epilog")
	switch {
	case p.OwnScript(hook) != "":
	case theirs == "":
		p.set(string(hook), own, reason)
	case strings.Contains(filepath.Base(theirs), "*") && !strings.ContainsAny(beside, "*?[") && !exists(beside) && !shared:
		p.open(beside, reason).add("#!/bin/sh", "exec "+own)
	case shellScript.MatchString(text) && shared:
		p.open(theirs, reason).insert(1, fmt.Sprintf(`[ "${SLURM_SCRIPT_CONTEXT-}" != %s_slurmd ] || %s`, strings.ToLower(string(hook)), own))
	case shellScript.MatchString(text):
		p.open(theirs, reason).insert(1, own)
	default:
		p.leave("Make your %s (%s) run %s too.", hook, theirs, own)
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// FilterLine is ours in job_submit.lua.
func (s Site) FilterLine() string {
	arguments := "slurm_job_submit"
	if s.TablePath() != filter.DefaultPath || s.PackDir != "" {
		arguments += ", " + filter.Quote(s.TablePath())
	}
	if s.PackDir != "" {
		arguments += ", " + filter.Quote(s.PackDir)
	}
	return fmt.Sprintf("slurm_job_submit = dofile(%s).around(%s)", filter.Quote(filepath.Join(s.Home, FilterName)), arguments)
}

func (p *planner) addFilter() {
	const reason = "The submit filter checks shares, and turns --gpu-share into shards, cores and memory."
	if p.LacksLua {
		p.leave("This Slurm has no job_submit_lua.so, so the submit filter is left out. %s", LuaCure)
		return
	}
	inUse := p.Conf.Lists("JobSubmitPlugins", "lua")
	switch {
	case p.HasFilter():
	case inUse && !exists(p.SubmitScript()):
		p.leave("On slurmctld's host, add this to the end of job_submit.lua, before any last `return`: %s", p.FilterLine())
	case !exists(p.SubmitScript()):
		p.open(p.SubmitScript(), reason).add("function slurm_job_submit() return slurm.SUCCESS end",
			"function slurm_job_modify() return slurm.SUCCESS end", "", p.FilterLine())
	default:
		file := p.open(p.SubmitScript(), reason)
		file.insert(finalReturn(file.lines), p.FilterLine())
	}
	if !inUse && exists(p.SubmitScript()) {
		p.leave("Read %s: it is not in use now, and the patch puts it to use.", p.SubmitScript())
	}
	if p.RuleSeeksGPU() {
		p.leave(`%s seems to look for "gpu" in a job's request. %s`, p.SubmitScript(), SiteRuleCure)
	}
	p.extend("JobSubmitPlugins", reason, "lua")
}

// finalReturn is the index of a Lua script's last statement if that is a return, after which nothing may stand.
func finalReturn(lines []string) int {
	for i, line := range slices.Backward(lines) {
		code, _, _ := strings.Cut(line, "--")
		switch words := strings.Fields(code); {
		case len(words) == 0:
		case words[0] == "return" && words[len(words)-1] != "end":
			return i
		default:
			return len(lines)
		}
	}
	return len(lines)
}

func (p *planner) steps() []string {
	nodes := slurm.JoinHosts(p.Nodes)
	steps := []string{
		"Install cotenant on EVERY host that reads these files, or sbatch fails and nodes drain.",
		"Save this output, apply it, and copy the files to the other hosts: patch -d / -p1 --binary <FILE",
	}
	if p.Observe {
		return append(steps, "Set observe_only: true in "+p.ConfigPath+", and run: scontrol reconfigure",
			"On the nodes with GPUs: systemctl enable --now cotenantd", "Check a node: cotenant doctor")
	}
	return append(steps,
		"While no GPU job runs on "+nodes+", restart slurmctld and every slurmd.",
		"On "+nodes+", with observe_only false: systemctl enable cotenantd && systemctl restart cotenantd",
		"On slurmctld's host: cotenant filter-table --output "+p.TablePath(),
		"Check both: cotenant doctor",
		"Try a share: srun --gpu-share=25% printenv CUDA_VISIBLE_DEVICES LD_PRELOAD")
}

package setup

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"cotenant/agent/config/site"
	"cotenant/agent/slurm"
)

// files are a site's, by name. DIR stands for their folder.
type files map[string]string

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (f files) write(t *testing.T) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	all := files{"lib/cotenant-prolog": "#!/bin/sh\n", "lib/cotenant-epilog": "#!/bin/sh\n"}
	maps.Copy(all, f)
	for name, text := range all {
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(strings.ReplaceAll(text, "DIR", dir)), 0o755))
	}
	return dir
}

func readFiles(t *testing.T, dir string) files {
	found := files{}
	must(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			text, _ := os.ReadFile(filepath.Join(dir, name))
			found[name] = strings.ReplaceAll(string(text), dir, "DIR")
		}
		return err
	}))
	return found
}

func planFor(t *testing.T, dir string, request Request) (Plan, error) {
	conf, err := slurm.ReadConf(filepath.Join(dir, "slurm.conf"))
	must(t, err)
	return Site{
		Conf: conf, Home: dir + "/lib", ConfigPath: site.DefaultPath, RunDir: site.Defaults().RunDir, LacksLua: slurm.Client{}.LacksLua(conf),
	}.Plan(request)
}

func apply(t *testing.T, plan Plan, flags ...string) {
	t.Helper()
	var patch strings.Builder
	for _, change := range plan.Changes {
		patch.WriteString(change.Diff)
	}
	cmd := exec.Command("patch", append([]string{"-d", "/", "-p1", "--binary", "--force", "--fuzz=0"}, flags...)...)
	cmd.Stdin = strings.NewReader(patch.String())
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s\n%s", err, output, &patch)
	}
}

// request is for A100s on two sockets: the first GPU on the second socket, as on many real boards.
func request(nodes string, migSlices ...int) Request {
	r := Request{Nodes: strings.Fields(nodes), Inventory: Inventory{Sockets: 2}}
	for i, slices := range migSlices {
		gpu := GPU{Name: "NVIDIA A100-SXM4-80GB", File: fmt.Sprint("/dev/nvidia", i), MIGSlices: slices, NearSockets: []int{(i + 1) % 2}}
		r.Inventory.GPUs = append(r.Inventory.GPUs, gpu)
	}
	return r
}

const (
	hooks      = "Prolog=DIR/lib/cotenant-prolog\nEpilog=DIR/lib/cotenant-epilog\n"
	ready      = hooks + "GresTypes=gpu,shard\n"
	filterLine = `slurm_job_submit = dofile("DIR/lib/cotenant_filter.lua").around(slurm_job_submit)` + "\n"
)

func TestPatches(t *testing.T) {
	for name, c := range map[string]struct {
		request       Request
		before, after files
		byHand        string
	}{
		"a node that Slurm knows no GPU of": {
			request: request("g1", 0, 0),
			before:  files{"slurm.conf": "AccountingStorageType=accounting_storage/slurmdbd\nNodeName=g1 Sockets=8 CoresPerSocket=16 ThreadsPerCore=2"},
			after: files{
				"slurm.conf": "AccountingStorageType=accounting_storage/slurmdbd\n" +
					"NodeName=g1 Sockets=8 CoresPerSocket=16 ThreadsPerCore=2 Gres=gpu:a100-sxm4-80gb:2,shard:a100-sxm4-80gb:16\n" +
					hooks + "GresTypes=gpu,shard\nAccountingStorageTRES=gres/gpu,gres/shard\nJobSubmitPlugins=lua\n",
				"gres.conf": "NodeName=g1 Name=gpu Type=a100-sxm4-80gb File=/dev/nvidia0 Cores=64-127\n" +
					"NodeName=g1 Name=gpu Type=a100-sxm4-80gb File=/dev/nvidia1 Cores=0-63\n" +
					"NodeName=g1 Name=shard Type=a100-sxm4-80gb Count=8 File=/dev/nvidia0\n" +
					"NodeName=g1 Name=shard Type=a100-sxm4-80gb Count=8 File=/dev/nvidia1\n",
				"plugstack.conf": "required DIR/lib/spank_cotenant.so\n",
			},
		},
		"one node out of a range, in an included file from Windows": {
			request: request("g2", 0),
			before: files{
				"slurm.conf": "\uFEFF# ours\r\ngrestypes=gpu JobSubmitPlugins=throttle # keep\r\nInclude nodes.conf\r\n",
				"nodes.conf": "NodeName=DEFAULT Gres=gpu:a:1,nic:2\r\nNodeName=g[1-4] \\\r\n  NodeAddr=10.0.0.[11-14] Port=7001-7004\r\n",
				"gres.conf":  "Name=gpu Type=a File=/dev/nvidia0\r\n",
			},
			after: files{
				"slurm.conf": "\uFEFF# ours\r\ngrestypes=gpu,shard JobSubmitPlugins=throttle,lua # keep\r\nInclude nodes.conf\r\n" + strings.ReplaceAll(hooks, "\n", "\r\n"),
				"nodes.conf": "NodeName=DEFAULT Gres=gpu:a:1,nic:2\r\nNodeName=g2 NodeAddr=10.0.0.12 Port=7002 Gres=gpu:a:1,shard:a:8,nic:2\r\n" +
					"NodeName=g1,g[3-4] NodeAddr=10.0.0.11,10.0.0.[13-14] Port=[7001,7003,7004]\r\n",
				"gres.conf": "Name=gpu Type=a File=/dev/nvidia0\r\nNodeName=g2 Name=shard Type=a Count=8 File=/dev/nvidia0\r\n",
			},
		},
		"untyped GPUs with shards, thread numbers, and a GPU kept from Slurm": {
			request: request("g1", 0, 0),
			before: files{
				"slurm.conf": ready + "NodeName=g[1-2] Sockets=2 CoresPerSocket=64 ThreadsPerCore=2 Gres=gpu:1,shard:4\nNodeName=c1\n",
				"gres.conf":  "Name=gpu File=/dev/nvidia1 CPUs=48-63,176-191\nName=shard Count=4\n",
			},
			after: files{"gres.conf": "NodeName=g1 Name=gpu File=/dev/nvidia1 Type=a100-sxm4-80gb Cores=0-63\n" +
				"NodeName=g2 Name=gpu File=/dev/nvidia1 CPUs=48-63,176-191\nNodeName=g2 Name=shard Count=4\n" +
				"NodeName=g1 Name=shard Type=a100-sxm4-80gb Count=4 File=/dev/nvidia1\n"},
		},
		"AutoDetect stays": {
			request: request("g1 g2", 0),
			before:  files{"slurm.conf": ready + "NodeName=g[1-2] Gres=gpu:a100:1\n", "gres.conf": "AutoDetect=nvml\n"},
			after: files{
				"slurm.conf": ready + "NodeName=g[1-2] Gres=gpu:a100:1,shard:a100:8\nJobSubmitPlugins=lua\n",
				"gres.conf":  "AutoDetect=nvml\nNodeName=g[1-2] Name=shard Type=a100 Count=8 File=/dev/nvidia0\n",
			},
		},
		"AutoDetect goes where a GPU is in MIG mode": {
			request: request("g1", 0, 4),
			before:  files{"slurm.conf": ready + "NodeName=g[1-2] Gres=gpu:a30:2\n", "gres.conf": "NodeName=g[1-2] AutoDetect=nvml\n"},
			after: files{"gres.conf": "NodeName=g2 AutoDetect=nvml\nNodeName=g1 AutoDetect=off\n" +
				"NodeName=g1 Name=gpu Type=a30 File=/dev/nvidia0\nNodeName=g1 Name=gpu Type=a30-mig File=/dev/nvidia1\n" +
				"NodeName=g1 Name=shard Type=a30 Count=8 File=/dev/nvidia0\nNodeName=g1 Name=shard Type=a30-mig Count=4 File=/dev/nvidia1\n"},
		},
		"fixed MIG instances are left alone": {
			request: request("g1", 0, 8),
			before:  files{"slurm.conf": ready + "NodeName=g1 Gres=gpu:a100:1,gpu:a100_3g.40gb:2\n", "gres.conf": "AutoDetect=nvml\n"},
			after: files{
				"slurm.conf": ready + "NodeName=g1 Gres=gpu:a100:1,shard:a100:8,gpu:a100_3g.40gb:2\nJobSubmitPlugins=lua\n",
				"gres.conf":  "AutoDetect=nvml\nNodeName=g1 Name=shard Type=a100 Count=8 File=/dev/nvidia0\n",
			},
		},
		"the site's scripts": {
			request: request("g1", 0),
			before: files{
				"slurm.conf":     "Prolog=DIR/prolog.d/*.sh\nEpilog=DIR/epilog\nJobSubmitPlugins=lua\nNodeName=g1 Gres=gpu:1,mps:100\n",
				"prolog.d/a.sh":  "#!/bin/sh\n",
				"epilog":         "#!/usr/bin/env bash\n# DIR/lib/cotenant-epilog\nexit 0\n",
				"job_submit.lua": "function slurm_job_submit()\n\treturn 0\nend\nreturn slurm.SUCCESS -- loaded\n\n-- the end",
			},
			after: files{
				"prolog.d/50-cotenant.sh": "#!/bin/sh\nexec DIR/lib/cotenant-prolog\n",
				"epilog":                  "#!/usr/bin/env bash\nDIR/lib/cotenant-epilog\n# DIR/lib/cotenant-epilog\nexit 0\n",
				"job_submit.lua":          "function slurm_job_submit()\n\treturn 0\nend\n" + filterLine + "return slurm.SUCCESS -- loaded\n\n-- the end",
			},
			byHand: "g1 keep gres/mps",
		},
		"a Slurm built without Lua": {
			request: request("g1", 0),
			before:  files{"slurm.conf": ready + "PluginDir=/absent:DIR/slurm\nNodeName=g1 Gres=gpu:a:1\n", "slurm/job_submit_throttle.so": ""},
			after:   files{"slurm.conf": ready + "PluginDir=/absent:DIR/slurm\nNodeName=g1 Gres=gpu:a:1,shard:a:8\n", "job_submit.lua": ""},
			byHand:  "no job_submit_lua.so",
		},
		"only observing, with a prolog that is no shell script": {
			request: Request{Observe: true},
			before:  files{"slurm.conf": "Prolog=DIR/p\nNodeName=g1 Gres=gpu:1\n", "p": "#!/usr/bin/python3\n"},
			after: files{
				"slurm.conf": "Prolog=DIR/p\nNodeName=g1 Gres=gpu:1\nEpilog=DIR/lib/cotenant-epilog\n",
				"p":          "#!/usr/bin/python3\n", "gres.conf": "", "job_submit.lua": "",
			},
			byHand: "Make your Prolog",
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := c.before.write(t)
			original := readFiles(t, dir)
			plan, err := planFor(t, dir, c.request)
			must(t, err)
			if told := strings.Join(plan.ByHand, "\n"); !strings.Contains(told, c.byHand) || c.byHand == "" && told != "" {
				t.Errorf("by hand: got %q, want %q", told, c.byHand)
			}
			apply(t, plan)
			patched := readFiles(t, dir)
			for name, want := range c.after {
				if diff := cmp.Diff(want, patched[name]); diff != "" {
					t.Errorf("%s: %s", name, diff)
				}
				if strings.HasPrefix(want, "#!") && !IsProgram(filepath.Join(dir, name)) {
					t.Errorf("%s cannot be run, which would drain the node", name)
				}
			}
			if again, err := planFor(t, dir, c.request); err != nil || len(again.Changes) > 0 {
				t.Errorf("a second run wants %+v, %v", again.Changes, err)
			}
			apply(t, plan, "-R")
			if diff := cmp.Diff(original, readFiles(t, dir)); diff != "" {
				t.Errorf("after patch -R: %s", diff)
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	dir := files{
		"slurm.conf":            "NodeName=g1 Gres=gpu:a:1\nNodeName=g2 Gres=gpu:b:1\n",
		"conf-cache/slurm.conf": "NodeName=g1\n",
	}.write(t)
	for want, r := range map[string]Request{
		"no NodeName line for g3":  request("g1 g3", 0),
		"gives g1 1 whole GPUs":    request("g1", 0, 0),
		"the GRES of g2 differ":    request("g1 g2", 0),
		"--shards=-1 must be from": {Shards: -1},
	} {
		if _, err := planFor(t, dir, r); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := planFor(t, dir+"/conf-cache", request("g1", 0)); err == nil || !strings.Contains(err.Error(), "configless") {
		t.Errorf("got %v for a configless node", err)
	}
}

func TestTheShippedSnippetsNeedNothingMore(t *testing.T) {
	snippets := readFiles(t, "../../etc/slurm")
	for name, text := range snippets {
		snippets[name] = strings.ReplaceAll(text, "/usr/lib/cotenant", "DIR/lib")
	}
	plan, err := planFor(t, snippets.write(t), request("gpu01 gpu16", 0, 0, 0, 8))
	if err != nil || len(plan.Changes)+len(plan.ByHand) > 0 {
		t.Errorf("got %+v, %v", plan, err)
	}
}

package slurm

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"
)

var siteFiles = map[string]string{
	"slurm.conf": `# Maintained by hand
ClusterName=Alpha
SlurmctldHost=head.example.org(10.0.0.1)
grestypes = gpu,bandwidth   # more to come
Prolog=/old Epilog=/etc/slurm/epilog\#1
Prolog=/etc/slurm/prolog.d/*
NodeName=DEFAULT Sockets=2 CoresPerSocket=16 Gres=gpu:4090:2
INCLUDE %c-nodes.conf
NodeSet=fast Feature=nvlink
PartitionName=DEFAULT TRESBillingWeights="CPU=1.0, GRES/gpu=8"
PartitionName=main Nodes=fast,cpu1 Default=YES
PartitionName=all Nodes=ALL TRESBillingWeights=CPU=2
`,
	"alpha-nodes.conf": `NodeName=g[08-10] NodeHostname=box[1-3]
nodename=default CoresPerSocket=32
NodeName=a1 Features=ib,nvlink \  # the new one
    gres=gpu:a100:1,gpu:a100_3g.20gb:2,\
bandwidth:lustre:no_consume:4K
NodeName=cpu1 Gres=""`,
	"gres.conf": `AutoDetect=nvml
NodeName=g[08-09] Autodetect=off Name=GPU File=/dev/nvidia[0-1] COREs=0-15
Name=shard Count=32
`,
	"cgroup.conf":         "constraindevices=yes\n",
	"plugstack.conf":      "include plugstack.d/*.conf\ninclude absent.d/*.conf\n#required /old.so\n",
	"plugstack.d/10.conf": "REQUIRED\t/usr/lib/a.so  x=1 y\n",
}

func writeConf(t testing.TB, files map[string]string, rewrite func(string) string) string {
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(rewrite(text)), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return filepath.Join(dir, "slurm.conf")
}

func TestConfAsSitesWriteIt(t *testing.T) {
	for name, rewrite := range map[string]func(string) string{
		"plain":           strings.Clone,
		"CRLF":            func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") },
		"BOM":             func(text string) string { return "\uFEFF" + text },
		"trailing spaces": func(text string) string { return strings.ReplaceAll(text, "\n", " \t\n") },
	} {
		t.Run(name, func(t *testing.T) {
			c, err := ReadConf(writeConf(t, siteFiles, rewrite))
			if err != nil {
				t.Fatal(err)
			}
			var got []string
			say := func(values ...any) { got = append(got, strings.TrimSpace(fmt.Sprintln(values...))) }
			say(c.Get("GresTypes"), c.Get("Prolog"), c.Get("Epilog"), c.Cgroup.Get("ConstrainDevices"), c.Get("Sockets"))
			say(c.IsController("head"), c.IsController("box2"), c.NodeOn("box2.example.org"), c.NodeOn("a1"), c.NodeOn("g09"))
			for _, node := range c.Nodes {
				sockets, cores := node.Shape()
				say(node.Names, sockets, cores, node.Count("gpu"), node.Count("bandwidth"), node.Line.First, node.Line.Last, node.Line.Comment)
			}
			say(c.Nodes[0].GRES[0].Type, c.Nodes[1].GRES[0].IsFixedMIG(), c.Nodes[1].GRES[1].IsFixedMIG())
			for _, partition := range c.Partitions {
				say(partition.Name, partition.Nodes, partition.Get("TRESBillingWeights"))
			}
			say(c.AutoDetect("g08"), "|", c.AutoDetect("g10"), c.GRESLines[1].Name, c.GRESLines[1].Files, c.GRESLines[2].IsFor("a1"))
			say(len(c.Plugins), c.Plugins[0].Required, c.Plugins[0].Library, c.Plugins[0].Args)
			want := []string{
				"gpu,bandwidth /etc/slurm/prolog.d/* /etc/slurm/epilog#1 yes",
				"true false g09 a1",
				"[g08 g09 g10] 2 16 2 0 1 1", "[a1] 2 32 3 4096 3 5 # the new one", "[cpu1] 2 32 0 0 6 6",
				"4090 false true",
				"main [a1 cpu1] CPU=1.0, GRES/gpu=8", "all [g08 g09 g10 a1 cpu1] CPU=2",
				"| nvml gpu [/dev/nvidia0 /dev/nvidia1] true",
				"1 true /usr/lib/a.so [x=1 y]",
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestBadConfNamesItsFault(t *testing.T) {
	for text, want := range map[string]string{
		"A=1\nReason=two words":       `slurm.conf:2: "words" is not Key=Value`,
		`A="open`:                     "is not Key=Value",
		"NodeName=g1\u00a0CPUs=2":     "no-break space",
		"Include slurm.conf":          "include itself",
		"Include absent.conf":         "not on this host",
		"Include /dev/null":           "not a regular file",
		"NodeName=a[9-1]":             "slurm.conf:1: host list",
		"NodeName=a[1-99999999]":      "at most",
		"NodeName=a Gres=gpu:a:b:2":   "NAME[:TYPE]:COUNT",
		"\xff\xfeA\x00=\x001\x00":     "save it as UTF-8",
		"# nothing":                   "has no settings",
		"PlugStackConfig=slurm.conf":  "`required PLUGIN`",
		strings.Repeat("#", 17<<20):   "larger than 16 MiB",
		"ClusterName=a\rNodeName=b\r": "line endings",
	} {
		_, err := ReadConf(writeConf(t, map[string]string{"slurm.conf": text}, strings.Clone))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
}

func TestAGRESLineNeedsAName(t *testing.T) {
	_, err := ReadConf(writeConf(t, map[string]string{"slurm.conf": "A=1", "gres.conf": "Name=gpu\n  File=/dev/nvidia0"}, strings.Clone))
	if err == nil || !strings.Contains(err.Error(), "gres.conf:2 has neither") {
		t.Errorf("got %v", err)
	}
}

func TestLuaIsSoughtBesideSlurmsCommands(t *testing.T) {
	for plugin, want := range map[string]bool{
		"lib64/slurm/job_submit_throttle.so": true, "lib/x86_64-linux-gnu/slurm-wlm/job_submit_throttle.so": true,
		"lib/slurm/job_submit_lua.so": false, "elsewhere/job_submit_throttle.so": false,
	} {
		prefix := filepath.Dir(writeConf(t, map[string]string{"bin/scontrol": "", plugin: ""}, strings.Clone))
		if got := (Client{BinDir: prefix + "/bin"}).LacksLua(&Conf{}); got != want {
			t.Errorf("with %s: got %t", plugin, got)
		}
	}
}

func TestConfiglessCopyIsKnown(t *testing.T) {
	dir := filepath.Dir(writeConf(t, map[string]string{"conf-cache/slurm.conf": "A=1"}, strings.Clone))
	if err := os.Symlink("conf-cache", filepath.Join(dir, "conf")); err != nil {
		t.Fatal(err)
	}
	if c, err := ReadConf(filepath.Join(dir, "conf/slurm.conf")); err != nil || !c.CopiedFromSlurmctld {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestCoresMustBeWholeSockets(t *testing.T) {
	node := ConfNode{Settings: ConfLine{}.With("CPUs", "256").With("CoresPerSocket", "64").With("ThreadsPerCore", "2")}
	for list, want := range map[string]bool{
		"": true, "0-63": true, "[64-127]": true, "0-31,32-127": true, "48-63": false, "0-63,128-191": false, "0-31,0-31": false, "near": false,
	} {
		if node.CoversSockets(list) != want {
			t.Errorf("Cores=%s: want %t", list, want)
		}
	}
}

func TestJoinedHostsExpandAgain(t *testing.T) {
	if got := JoinHosts([]string{"g08", "g09", "g10", "g12", "head"}); got != "g[08-10],g12,head" {
		t.Errorf("got %s", got)
	}
	rapid.Check(t, func(t *rapid.T) {
		names := rapid.SliceOfN(rapid.StringMatching(`[ab]0?(8|9|10|11)?`), 1, 12).Draw(t, "names")
		if again, err := ExpandHosts(JoinHosts(names)); err != nil || !slices.Equal(again, names) {
			t.Fatalf("%s gave %v, %v", JoinHosts(names), again, err)
		}
	})
}

// FuzzConf also holds that a line which init rewrites means what it meant.
func FuzzConf(f *testing.F) {
	for _, text := range siteFiles {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var file ConfFile
		for _, line := range splitStatements("f", text) {
			if line.parsePairs() != nil {
				continue
			}
			again := splitStatements("f", line.String())
			if len(again) != 1 || again[0].parsePairs() != nil || !slices.Equal(again[0].Pairs, line.Pairs) {
				t.Fatalf("%q was written as %q, and read as %+v", line.Pairs, line, again)
			}
			file.Lines = append(file.Lines, line)
		}
		c := Conf{ConfFile: file, GRES: file, Plugstack: file}
		for _, step := range []func() error{c.readNodes, c.readPartitions, c.readGRES, c.readPlugins} {
			_ = step()
		}
		for _, node := range c.Nodes {
			node.CoversSockets(node.Settings.Get("Cores"))
		}
		c.AutoDetect(c.NodeOn("a1"))
	})
}

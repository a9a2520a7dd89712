package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// confPlaces are where packages and source builds keep slurm.conf, and then a configless slurmd's copy.
var confPlaces = []string{"/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf"}

// ErrNoConf means that this host has no slurm.conf.
var ErrNoConf = errors.New("no slurm.conf on this host: give its path with --slurm-conf, or on a configless cluster use a host that runs slurmd or slurmctld")

// ConfFile is a file's statements, with those of the files that it includes. An absent file has none.
type ConfFile struct {
	Path  string
	Lines []ConfLine
}

// Conf is a site's configuration as its files give it, whether or not Slurm is running.
type Conf struct {
	ConfFile            // slurm.conf
	GRES, Cgroup        ConfFile
	Plugstack           ConfFile
	Nodes               []ConfNode
	Partitions          []ConfPartition
	Plugins             []ConfPlugin
	GRESLines           []ConfGRES
	CopiedFromSlurmctld bool // configless: changes to these files would be lost
}

// ConfPlugin is a line of plugstack.conf.
type ConfPlugin struct {
	ConfLine
	Required bool
	Library  string
	Args     []string
}

// Setting is the last line that sets a cluster-wide key.
func (f ConfFile) Setting(key string) (ConfLine, bool) {
	for _, line := range slices.Backward(f.Lines) {
		if line.sets(key) {
			return line, true
		}
	}
	return ConfLine{}, false
}

func (l ConfLine) sets(key string) bool {
	if l.Is("NodeName") || l.Is("PartitionName") {
		return false
	}
	return slices.ContainsFunc(l.Pairs, func(pair ConfPair) bool { return strings.EqualFold(pair.Key, key) })
}

// Get is a cluster-wide value, or "".
func (f ConfFile) Get(key string) string {
	line, _ := f.Setting(key)
	return line.Get(key)
}

// All is every value of a key that may be repeated, such as SlurmctldHost.
func (f ConfFile) All(key string) []string {
	var values []string
	for _, line := range f.Lines {
		if line.sets(key) && line.Get(key) != "" {
			values = append(values, line.Get(key))
		}
	}
	return values
}

// Lists tells whether a value that is a list has this item.
func (f ConfFile) Lists(key, item string) bool { return HasFold(strings.Split(f.Get(key), ","), item) }

// Beside is the path of a file that Slurm looks for next to slurm.conf.
func (c *Conf) Beside(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(filepath.Dir(c.Path), name)
}

// UsesSlurmdbd tells whether jobs are recorded in a database.
func (c *Conf) UsesSlurmdbd() bool {
	return strings.HasSuffix(strings.ToLower(c.Get("AccountingStorageType")), "slurmdbd")
}

// IsController tells whether slurmctld runs on this host.
func (c *Conf) IsController(host string) bool {
	return slices.ContainsFunc(append(c.All("SlurmctldHost"), c.All("ControlMachine")...), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "(")
		return sameHost(name, host)
	})
}

func sameHost(name, host string) bool {
	name, _, _ = strings.Cut(name, ".")
	host, _, _ = strings.Cut(host, ".")
	return strings.EqualFold(name, host) || name == "localhost"
}

// FindConf is the path of this host's slurm.conf.
func (c Client) FindConf(ctx context.Context) (string, error) {
	if path := os.Getenv("SLURM_CONF"); path != "" {
		return path, nil
	}
	if path := firstFile(confPlaces...); path != "" {
		return path, nil
	}
	settings, _ := c.Settings(ctx) // a Slurm built for another place knows where that is
	if path := firstFile(settings["SLURM_CONF"]); path != "" {
		return path, nil
	}
	return "", ErrNoConf
}

// LacksLua tells whether this host's Slurm was built without the Lua submit plugin. It is false if
// Slurm's plugins cannot be found.
func (c Client) LacksLua(conf *Conf) bool {
	dirs := filepath.SplitList(conf.Get("PluginDir"))
	if scontrol, err := filepath.EvalSymlinks(c.locate("scontrol")); err == nil && len(dirs) == 0 {
		prefix := filepath.Dir(filepath.Dir(scontrol))
		dirs = []string{prefix + "/lib*/slurm", prefix + "/lib/*/slurm*"}
	}
	has := func(plugin string) bool {
		return slices.ContainsFunc(dirs, func(dir string) bool {
			found, _ := filepath.Glob(filepath.Join(dir, "job_submit_"+plugin+".so"))
			return len(found) > 0
		})
	}
	return has("*") && !has("lua")
}

func firstFile(paths ...string) string {
	for _, path := range paths {
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return ""
}

// ReadConf reads slurm.conf, and the gres.conf, cgroup.conf and plugstack.conf that go with it.
func ReadConf(path string) (*Conf, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	reader := confReader{dir: filepath.Dir(path)}
	if err := reader.read(path); err != nil {
		return nil, err
	}
	if len(reader.lines) == 0 {
		return nil, fmt.Errorf("%s has no settings: is it the right file?", path)
	}
	c := &Conf{ConfFile: ConfFile{Path: path, Lines: reader.lines}}
	realPath, _ := filepath.EvalSymlinks(path)
	c.CopiedFromSlurmctld = filepath.Base(filepath.Dir(realPath)) == "conf-cache"

	var gresErr, cgroupErr, plugstackErr error
	c.GRES, gresErr = readOptional(c.Beside("gres.conf"), confReader{cluster: reader.cluster})
	c.Cgroup, cgroupErr = readOptional(c.Beside("cgroup.conf"), confReader{cluster: reader.cluster})
	c.Plugstack, plugstackErr = readOptional(c.Beside(cmp.Or(c.Get("PlugStackConfig"), "plugstack.conf")), confReader{words: true})
	if err := cmp.Or(gresErr, cgroupErr, plugstackErr); err != nil {
		return nil, err
	}
	for _, step := range []func() error{c.readNodes, c.readPartitions, c.readGRES, c.readPlugins} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (c *Conf) readPlugins() error {
	for _, line := range c.Plugstack.Lines {
		words := strings.Fields(line.text)
		if len(words) < 2 || !HasFold([]string{"required", "optional"}, words[0]) {
			return fmt.Errorf("%s: %.60q must be `required PLUGIN`, `optional PLUGIN` or `include FILES`", line.Place(), line.text)
		}
		plugin := ConfPlugin{ConfLine: line, Required: strings.EqualFold(words[0], "required"), Library: words[1], Args: words[2:]}
		c.Plugins = append(c.Plugins, plugin)
	}
	return nil
}

package cluster

import (
	"bytes"
	"context"
	"crypto/rand"
	"embed"
	"errors"
	"fmt"
	"maps"
	mathrand "math/rand/v2"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"text/template"

	"go.yaml.in/yaml/v3"

	"cotenant/agent/config"
	"cotenant/agent/share"
	"cotenant/cmd/text"
	"cotenant/sandbox/emu"
)

//go:embed templates
var templates embed.FS

// products are copied in, since jobs of other users may not be able to read the checkout.
var products = []string{
	"cotenant", "cotenantd", "cotenant-hook", "cotenant-prolog", "cotenant-epilog", "cotenant-sandbox", "gpuload",
	"spank_cotenant.so", "libcotenant_step.so", "libcotenant_interposer.so", "cotenant_filter.lua", "cotenant_auto.lua",
	"cotenant_request.lua", "cotenant_gpus.lua", "cotenant_policy.lua", "cotenant_host.lua", "cotenant_share.lua",
	"cotenant_guest.lua",
	"cotenant_work.lua", "cotenant_history.lua",
	"cotenant-selftest", "cotenant-probe",
}

// plainHost is a name that slurm.conf can hold. A machine that was given none is called "(none)".
var plainHost = regexp.MustCompile(`^[\w-]+$`)

// layout is what the templates are filled in from.
type layout struct {
	*Cluster
	Host, User, UID string
	Loopback        bool // the host's name is 127.0.0.1, so Slurm can be kept to that address
	Systemd         bool
	OwnSlurm        bool
	LibraryPath     string // the caller's, where a real driver may be
	ControllerPort  int
	Nodes           []nodeLayout
	MemoryMiB       uint64
	AccountingLines []string
	Guests          guestLayout
}

type nodeLayout struct {
	Name, GRES string
	Port       int
	GPUs       []gpuLayout
}

type gpuLayout struct {
	File, Type, Cores string
	MIG               bool
}

// Shared is the GRES that the GPUs are divided into.
func (l layout) Shared() string {
	if l.MPS {
		return "mps"
	}
	return "shard"
}

// PerGPU is how much of it each GPU has.
func (l layout) PerGPU() int {
	if l.MPS {
		return 100
	}
	return l.Shards
}

func (l layout) CoresPerSocket() int   { return (l.CPUs/l.Threads + l.Guests.Cores) / l.Sockets }
func (l layout) RealMemory() uint64    { return l.MemoryMiB + uint64(l.Guests.MemoryMiB) }
func (l layout) DefaultMemory() uint64 { return max(min(l.MemoryMiB/uint64(l.CPUs)/2, 1024), 1) }

func (c *Cluster) configure(ctx context.Context) error {
	syscall.Umask(0o022)
	for _, dir := range []string{"bin", "etc", "log", "run", "state", "spool"} {
		if err := os.Mkdir(c.Path(dir), 0o755); err != nil {
			return err
		}
	}
	settings, err := c.writeSettings()
	if err != nil {
		return err
	}
	if c.RealGPUs && settings.Mode == share.MIG {
		return errors.New("--real-gpus makes no MIG instances: leave out mode=mig")
	}
	if c.MIGGPUs < 0 {
		c.MIGGPUs = 0
		if settings.Mode == share.MIG {
			c.MIGGPUs = c.GPUs
		}
	}
	if err := c.copyProducts(); err != nil {
		return err
	}
	if err := os.WriteFile(c.Path("etc", "munge.key"), []byte(rand.Text()+rand.Text()), 0o600); err != nil {
		return err
	}
	if c.Cgroups == "v2" {
		_ = os.Mkdir(systemSlice, 0o755) // systemd has made it, where there is one
	}
	guests, err := c.layGuests(ctx, settings)
	if err != nil {
		return err
	}
	l, err := c.lay(settings.DriverRoot, guests)
	if err != nil {
		return err
	}
	return l.render()
}

func (c *Cluster) writeSettings() (config.Config, error) {
	settings := map[string]any{"run_dir": c.RunDir("%n"), "state_dir": c.Path("nodes", "%n", "state"), "driver_root": c.driverRoot("%n")}
	if c.RealGPUs {
		delete(settings, "driver_root")
	}
	settings["pack"] = map[string]any{"dir": c.Path("pack")}
	for _, setting := range c.Set {
		key, text, ok := strings.Cut(setting, "=")
		if !ok {
			return config.Config{}, fmt.Errorf("--set %.40q must be KEY=VALUE, as in mode=mps", setting)
		}
		var value any
		if yaml.Unmarshal([]byte(text), &value) != nil {
			value = text
		}
		section := settings
		if name, rest, nested := strings.Cut(key, "."); nested {
			if _, ok := settings[name].(map[string]any); !ok {
				settings[name] = map[string]any{}
			}
			section, key = settings[name].(map[string]any), rest
		}
		section[key] = value
	}
	text, err := yaml.Marshal(settings)
	if err != nil {
		return config.Config{}, err
	}
	parsed, err := config.Parse(text)
	if err != nil {
		return config.Config{}, fmt.Errorf("--set: %w", err)
	}
	return parsed, errors.Join(os.WriteFile(c.NodeSettings(), text, 0o644), c.writeLoginSettings(settings))
}

func (c *Cluster) copyProducts() error {
	for _, name := range products {
		content, err := os.ReadFile(filepath.Join(c.Products, name))
		if err != nil {
			return fmt.Errorf("%w: run make", err)
		}
		// A process that forks while the file is open for writing would make it "busy" to run.
		syscall.ForkLock.RLock()
		err = os.WriteFile(c.Path("bin", name), content, 0o755)
		syscall.ForkLock.RUnlock()
		if err != nil {
			return err
		}
	}
	return c.linkOwnSlurm()
}

// linkOwnSlurm gives a Slurm that came with our programs a path that slurm.conf can hold, and a place on PATH.
func (c *Cluster) linkOwnSlurm() error {
	if !exists(c.ownSlurm()) {
		return nil
	}
	programs, err := os.ReadDir(c.ownSlurm("bin"))
	problems := []error{err, os.Symlink(c.ownSlurm(), c.Path("slurm"))}
	for _, program := range programs {
		problems = append(problems, os.Symlink(c.ownSlurm("bin", program.Name()), c.Path("bin", program.Name())))
	}
	return errors.Join(problems...)
}

func (c *Cluster) lay(driverRoot string, guests guestLayout) (layout, error) {
	l := layout{Cluster: c, Guests: guests, ControllerPort: FreePort(), Systemd: exists("/run/systemd/system")}
	l.OwnSlurm, l.LibraryPath = exists(c.ownSlurm()), os.Getenv("LD_LIBRARY_PATH")
	host, hostErr := os.Hostname()
	account, userErr := user.Current()
	var system syscall.Sysinfo_t
	if err := errors.Join(hostErr, userErr, syscall.Sysinfo(&system)); err != nil {
		return l, err
	}
	l.Host, _, _ = strings.Cut(host, ".")
	if !plainHost.MatchString(l.Host) {
		l.Host = "localhost"
	}
	l.User, l.UID, l.MemoryMiB = account.Username, account.Uid, system.Totalram*uint64(system.Unit)/share.MiB
	if hosts, err := os.ReadFile("/etc/hosts"); err == nil {
		l.Loopback = onlyLoopback(string(hosts), host)
	}
	for _, name := range c.allNodes() {
		gpus, err := l.layGPUs(name, driverRoot)
		if err != nil {
			return l, err
		}
		l.Nodes = append(l.Nodes, nodeLayout{Name: name, Port: FreePort(), GPUs: gpus, GRES: l.gres(gpus)})
	}
	var err error
	l.AccountingLines, err = c.configureAccounting(guests)
	return l, err
}

func onlyLoopback(hosts, name string) bool {
	for line := range strings.Lines(hosts) {
		if words := strings.Fields(line); len(words) > 1 && slices.Contains(words[1:], name) {
			return words[0] == "127.0.0.1"
		}
	}
	return false
}

func (l layout) layGPUs(node, driverRoot string) ([]gpuLayout, error) {
	if l.RealGPUs {
		return l.layRealGPUs(driverRoot)
	}
	settings, err := emu.ParseSettings(l.Emulate)
	if err != nil {
		return nil, err
	}
	machine, err := emu.Create(l.driverRoot(node), emu.Spec{
		Products: filepath.Join(l.Products, "emu"), Model: l.Model, Driver: l.Driver, GPUs: l.GPUs, MIGGPUs: l.MIGGPUs, Seed: node,
		Settings: settings, Fabric: l.Path("fabric"),
	})
	if err != nil {
		return nil, err
	}
	var gpus []gpuLayout
	for i, gpu := range machine.GPUs() {
		gpuType := l.Model
		if gpu.MIG {
			gpuType += "-mig"
		}
		gpus = append(gpus, gpuLayout{File: gpu.DeviceFile, Type: gpuType, Cores: l.coresOf(i, l.GPUs), MIG: gpu.MIG})
	}
	return gpus, nil
}

// gres is a node's Gres= in slurm.conf.
func (l layout) gres(gpus []gpuLayout) string {
	counts := map[string]int{}
	for _, gpu := range gpus {
		counts[gpu.Type]++
	}
	var gres []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		gres = append(gres, fmt.Sprintf("gpu:%s:%d,%s:%[1]s:%[4]d", name, counts[name], l.Shared(), counts[name]*l.PerGPU()))
	}
	if slots := guestSlots(gpus); l.Guests.GRES != "" && slots > 0 {
		gres = append(gres, fmt.Sprint(l.Guests.GRES, ":idle:", slots))
	}
	return strings.Join(gres, ",")
}

func (l layout) render() error {
	files, err := template.New("").Funcs(template.FuncMap{"export": text.Export}).ParseFS(templates, "templates/*")
	if err != nil {
		return err
	}
	for _, file := range files.Templates() {
		var text bytes.Buffer
		if err := file.Execute(&text, l); err != nil {
			return err
		}
		mode := os.FileMode(0o644)
		if bytes.HasPrefix(text.Bytes(), []byte("#!")) {
			mode = 0o755
		}
		if err := os.WriteFile(l.Path("etc", strings.TrimSuffix(file.Name(), ".tmpl")), text.Bytes(), mode); err != nil {
			return err
		}
	}
	return nil
}

// FreePort is below the range that the kernel hands to clients, so that none takes it before its daemon does.
func FreePort() int {
	for {
		port := 10000 + mathrand.IntN(22000)
		listener, err := net.Listen("tcp4", fmt.Sprint("127.0.0.1:", port))
		if err == nil {
			listener.Close()
		}
		if _, taken := portsGiven.LoadOrStore(port, true); !taken && !errors.Is(err, syscall.EADDRINUSE) {
			return port
		}
	}
}

var portsGiven sync.Map

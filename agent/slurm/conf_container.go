package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// PrivateShm is like Conf.PrivateShm, for a caller that has not read slurm.conf.
func (c Client) PrivateShm(ctx context.Context, node string) (file string, err error) {
	confPath, err := c.FindConf(ctx)
	if err != nil {
		return "", err
	}
	conf, err := ReadConf(confPath)
	if err != nil {
		return "", err
	}
	return conf.PrivateShm(node)
}

// PrivateShm names the file by which Slurm gives each job on a node a /dev/shm of its own, or is "" if it
// does not. An MPS client cannot reach its server from there. With an error, the file is still named.
func (c *Conf) PrivateShm(node string) (file string, err error) {
	var mounts jobMounts
	switch path.Base(strings.ToLower(cmp.Or(c.Get("NamespaceType"), c.Get("JobContainerType")))) {
	case "tmpfs":
		file = c.Beside("job_container.conf")
		mounts, err = readTmpfsMounts(file, strings.ToLower(c.Get("ClusterName")), node)
	case "linux":
		file = c.Beside("namespace.yaml")
		mounts, err = readNamespaceMounts(file, node)
	}
	if err == nil && !mounts.hideShm() {
		return "", nil
	}
	return file, err
}

// jobMounts are the folders that a job has to itself.
type jobMounts struct {
	BasePath string `yaml:"base_path"`
	Dirs     string
	DirConfs []struct{ Path string } `yaml:"dir_confs"`
}

func (m jobMounts) over(defaults jobMounts) jobMounts {
	m.BasePath = cmp.Or(m.BasePath, defaults.BasePath)
	if m.Dirs == "" && m.DirConfs == nil {
		m.Dirs, m.DirConfs = defaults.Dirs, defaults.DirConfs
	}
	return m
}

func (m jobMounts) hideShm() bool {
	dirs := strings.Split(cmp.Or(m.Dirs, "/tmp,/dev/shm"), ",")
	if m.DirConfs != nil {
		dirs = nil
		for _, dir := range m.DirConfs {
			dirs = append(dirs, dir.Path)
		}
	}
	enabled := m.BasePath != "" && !strings.EqualFold(m.BasePath, "none")
	return enabled && slices.ContainsFunc(dirs, func(dir string) bool { return path.Clean(strings.TrimSpace(dir)) == "/dev/shm" })
}

func readTmpfsMounts(file, cluster, node string) (jobMounts, error) {
	conf, err := readOptional(file, confReader{cluster: cluster})
	if err != nil {
		return jobMounts{}, err
	}
	mounts := jobMounts{BasePath: conf.Get("BasePath"), Dirs: conf.Get("Dirs")}
	for _, line := range conf.Lines {
		nodes, err := ExpandHosts(line.Get("NodeName"))
		if err != nil {
			return mounts, fmt.Errorf("%s: %w", line.Place(), err)
		}
		if slices.Contains(nodes, node) {
			mounts = jobMounts{BasePath: line.Get("BasePath"), Dirs: line.Get("Dirs")}.over(mounts)
		}
	}
	return mounts, nil
}

func readNamespaceMounts(file, node string) (jobMounts, error) {
	var conf struct {
		Defaults  jobMounts
		NodeConfs []struct {
			Nodes   []string
			Options jobMounts
		} `yaml:"node_confs"`
	}
	text, err := ReadConfText(file)
	if err == nil {
		err = yaml.Unmarshal([]byte(text), &conf)
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return jobMounts{}, fmt.Errorf("%s: %w", file, err)
	}
	for _, entry := range conf.NodeConfs {
		nodes, err := ExpandHosts(strings.Join(entry.Nodes, ","))
		if err != nil {
			return jobMounts{}, fmt.Errorf("%s: %w", file, err)
		}
		if slices.Contains(nodes, node) {
			return entry.Options.over(conf.Defaults), nil
		}
	}
	return conf.Defaults, nil
}

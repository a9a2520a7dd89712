package loans

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/utils/cpuset"
)

const (
	cpusFile = "cpuset.cpus"
	memsFile = "cpuset.mems"
)

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func read(dir, name string) (string, error) {
	text, err := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(text)), err
}

func readCPUs(dir string) (cpuset.CPUSet, error) {
	text, err := read(dir, cpusFile)
	if err != nil {
		return cpuset.New(), err
	}
	return cpuset.Parse(text)
}

// set writes only a change, since the kernel rebuilds its scheduling domains for a cpuset's.
func set(dir, name string, value any) error {
	text := fmt.Sprint(value)
	if now, err := read(dir, name); err != nil || now == text {
		return err
	}
	return os.WriteFile(filepath.Join(dir, name), []byte(text), 0)
}

func move(dir, name string, id int) error {
	return unlessGone(os.WriteFile(filepath.Join(dir, name), []byte(strconv.Itoa(id)), 0))
}

func unlessGone(err error) error {
	if errors.Is(err, unix.ESRCH) {
		return nil
	}
	return err
}

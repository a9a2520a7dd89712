// Package jobenv gives a job's limits to a login or a container that lacks its environment.
// It links little, since the hook holds it: that program is static, and so runs in any image.
package jobenv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/config/site"
	"cotenant/agent/share"
)

// Print writes the shell commands that set the limits of the caller's job. Outside a job with a share there are none.
func Print(ctx context.Context, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second) // it runs in login scripts
	defer cancel()
	var failures []error
	for _, runDir := range site.Load(site.Path()).RunDirs() {
		reply, err := api.Call(ctx, api.Socket(runDir), api.Request{Op: api.OwnGrant})
		if reply.Grant != nil {
			write(out, *reply.Grant)
			return nil
		}
		if !errors.Is(err, fs.ErrNotExist) {
			failures = append(failures, err)
		}
	}
	if err := errors.Join(failures...); err != nil {
		return fmt.Errorf("if this login or container is in a job with a GPU share, its limits are not in force here: %w", err)
	}
	return nil
}

// These list what a job's environment has from us, so that a job submitted from inside it can drop that.
const (
	setByUs       = "COTENANT_VARIABLES"
	preloadedByUs = "COTENANT_PRELOAD"
	defaultOf     = "COTENANT_DEFAULT_" // with a name after it, what we gave to a variable that the user may change
)

// write does for a shell what spank/task.c does for a task.
func write(out io.Writer, grant share.Grant) {
	env := map[string]string{}
	for name, value := range grant.Defaults {
		if _, own := os.LookupEnv(name); !own {
			env[name] = value
		}
	}
	maps.Copy(env, grant.Env)
	names := slices.AppendSeq(strings.Fields(os.Getenv(setByUs)), maps.Keys(env))
	slices.Sort(names)
	for name := range grant.Defaults {
		env[defaultOf+name] = env[name]
	}
	env[setByUs] = strings.Join(slices.Compact(names), " ")
	env["CUDA_VISIBLE_DEVICES"] = grant.Device
	if grant.Preload != "" {
		env["LD_PRELOAD"], env[preloadedByUs] = arrangePreload(os.Getenv("LD_PRELOAD"), grant.Preload), grant.Preload
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if env[name] != "" {
			fmt.Fprintf(out, "export %s='%s'\n", name, strings.ReplaceAll(env[name], "'", `'\''`))
		}
	}
}

// arrangePreload follows agent/interposer/preload.h: the library goes last, but ahead of any whose functions it wraps.
func arrangePreload(list, library string) string {
	entries := strings.FieldsFunc(list, func(r rune) bool { return r == ':' || r == ' ' })
	entries = slices.DeleteFunc(entries, func(entry string) bool { return entry == library })
	at := slices.IndexFunc(entries, func(entry string) bool {
		name, _, isLibrary := strings.Cut(path.Base(entry), ".so")
		return isLibrary && slices.Contains([]string{"libcuda", "libnvidia-ml", "libc", "libdl"}, name)
	})
	if at < 0 {
		at = len(entries)
	}
	return strings.Join(slices.Insert(entries, at, library), ":")
}

package selftest

import (
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

//go:embed scripts/*.py
var scripts embed.FS

// framework is a library that the Python of --python may have. Its script answers "version".
type framework struct {
	need         needs
	name, script string
}

var (
	torchFramework      = framework{pyTorch, "PyTorch", "workload.py"}
	jaxFramework        = framework{jax, "JAX", "train_jax.py"}
	tensorFlowFramework = framework{tensorFlow, "TensorFlow", "use_tensorflow.py"}
	frameworks          = []framework{torchFramework, jaxFramework, tensorFlowFramework}
)

// noPreallocation keeps JAX from taking three quarters of the GPU.
const noPreallocation = "XLA_PYTHON_CLIENT_PREALLOCATE=false"

func (s *suite) writeScripts() error { return os.CopyFS(s.dir, scripts) }

func (t *trial) python(script string, arguments ...string) []string {
	return append([]string{t.Python, filepath.Join(t.dir, "scripts", script)}, arguments...)
}

// find asks once, since importing a framework takes seconds.
func (t *trial) find(f framework) error {
	if _, tried := t.missing[f]; !tried {
		t.missing[f] = t.tryImport(f)
	}
	return t.missing[f]
}

func (t *trial) tryImport(f framework) error {
	if t.Python == "" {
		return skipped(f.name + " is left out: name an interpreter with --python")
	}
	if _, err := exec.LookPath(t.Python); err != nil {
		return skipped("there is no Python: name an interpreter that has " + f.name + " with --python")
	}
	result, err := t.ask("version", nil, append([]string{"env", noPreallocation}, t.python(f.script, "version")...))
	if err != nil {
		return skipped(fmt.Sprintf("no %s that can use the GPU (see --python): %v", f.name, err))
	}
	t.see("%s %s", f.name, result.Version)
	return nil
}

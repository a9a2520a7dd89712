package released

import (
	"bytes"
	"encoding/gob"
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/gcexportdata"
	"golang.org/x/tools/go/packages"
)

const root = "../../.."

var (
	source = flag.String("source", "", "the source tree of a release to pin")
	into   = flag.String("into", "", "the folder for its fixtures")
)

// TestWriteNames is the step of the script pin that needs this package's code.
func TestWriteNames(t *testing.T) {
	if *source == "" {
		t.Skip("only the script pin runs this")
	}
	exports := map[string][]byte{}
	for _, p := range importable(t, *source) {
		var export bytes.Buffer
		must(t, gcexportdata.Write(&export, token.NewFileSet(), p)) // with no file set, it holds no path
		exports[p.Path()] = export.Bytes()
	}
	var bundle bytes.Buffer
	must(t, gob.NewEncoder(&bundle).Encode(exports))
	// Each package repeats the types that it uses, which only a long window compresses away.
	compressor, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedBestCompression))
	must(t, err)
	must(t, os.WriteFile(filepath.Join(*into, "api.zst"), compressor.EncodeAll(bundle.Bytes(), nil), 0o644))
	var lines strings.Builder
	for _, s := range taggedStructs(t, *source) {
		fmt.Fprintln(&lines, s.dir, strings.Join(s.fields, " "))
	}
	must(t, os.WriteFile(filepath.Join(*into, "tags.txt"), []byte(lines.String()), 0o644))
}

// importable loads the packages of a source tree that another program can import.
func importable(t *testing.T, tree string) (found []*types.Package) {
	all, err := packages.Load(&packages.Config{Dir: tree, Mode: packages.NeedName | packages.NeedTypes}, "./...")
	must(t, err)
	for _, p := range all {
		if len(p.Errors) > 0 {
			t.Fatal(p.Errors)
		}
		if p.Name != "main" && !strings.Contains(p.PkgPath, "/internal/") {
			found = append(found, p.Types)
		}
	}
	return found
}

func TestNoExportedNameIsGone(t *testing.T) {
	now := &apidiff.Module{Path: "cotenant", Packages: importable(t, root)}
	eachRelease(t, func(t *testing.T, release folder) {
		bundle, err := zstd.NewReader(bytes.NewReader(release.read(t, "api.zst")))
		must(t, err)
		defer bundle.Close()
		var exports map[string][]byte
		must(t, gob.NewDecoder(bundle).Decode(&exports))
		var then []*types.Package
		imports := map[string]*types.Package{}
		for path, export := range exports {
			p, err := gcexportdata.Read(bytes.NewReader(export), token.NewFileSet(), imports, path)
			must(t, err)
			then = append(then, p)
		}
		if len(then) == 0 {
			t.Fatal("the fixture holds no package")
		}
		for _, change := range apidiff.ModuleChanges(&apidiff.Module{Path: "cotenant", Packages: then}, now).Changes {
			// A program still builds when a default is tuned. Values that are stored have tests of their own.
			if !change.Compatible && !strings.Contains(change.Message, "value changed") {
				t.Errorf("%s: keep what was released, as a deprecated forwarder if need be", change.Message)
			}
		}
	})
}

// tagged is a struct with names for JSON or the settings file.
type tagged struct {
	dir    string
	fields []string // as in json:job_id or mapstructure:mode
}

func taggedStructs(t *testing.T, tree string) (all []tagged) {
	for _, top := range []string{"agent", "cmd", "db", "spank"} {
		must(t, fs.WalkDir(os.DirFS(tree), top, func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(tree, path), nil, parser.SkipObjectResolution)
			if err != nil {
				return err
			}
			for node := range ast.Preorder(file) {
				if fields := tagsOf(node); len(fields) > 0 {
					all = append(all, tagged{filepath.Dir(path), fields})
				}
			}
			return nil
		}))
	}
	return all
}

func tagsOf(node ast.Node) (names []string) {
	structure, isStruct := node.(*ast.StructType)
	if !isStruct {
		return nil
	}
	for _, field := range structure.Fields.List {
		if field.Tag == nil {
			continue
		}
		for _, kind := range []string{"json", "mapstructure"} {
			tag := reflect.StructTag(strings.Trim(field.Tag.Value, "`")).Get(kind)
			if name, _, _ := strings.Cut(tag, ","); name != "" && name != "-" {
				names = append(names, kind+":"+name)
			}
		}
	}
	return names
}

// orphans lists the released structs that have no heir of their own with all of their tags. An heir is
// in the same package, or in a new one if it has moved. It may have another Go name, and more fields.
func orphans(then, now []tagged) (lost []tagged) {
	hadTags := map[string]bool{}
	for _, old := range then {
		hadTags[old.dir] = true
	}
	// The largest choose first, and take the smallest heir, so that none takes what another needs.
	then, now = slices.Clone(then), slices.Clone(now)
	slices.SortStableFunc(then, func(a, b tagged) int { return len(b.fields) - len(a.fields) })
	slices.SortStableFunc(now, func(a, b tagged) int { return len(a.fields) - len(b.fields) })
	for _, old := range then {
		heir := slices.IndexFunc(now, func(s tagged) bool {
			lacks := func(field string) bool { return !slices.Contains(s.fields, field) }
			return (s.dir == old.dir || !hadTags[s.dir]) && !slices.ContainsFunc(old.fields, lacks)
		})
		if heir < 0 {
			lost = append(lost, old)
		} else {
			now = slices.Delete(now, heir, heir+1)
		}
	}
	return lost
}

func (f folder) taggedStructs(t *testing.T) (all []tagged) {
	for line := range strings.Lines(string(f.read(t, "tags.txt"))) {
		words := strings.Fields(line)
		all = append(all, tagged{words[0], words[1:]})
	}
	return all
}

func TestNoTagIsGone(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		for _, old := range orphans(release.taggedStructs(t), taggedStructs(t, root)) {
			t.Errorf("no struct of %s has all of these released tags: %s", old.dir, strings.Join(old.fields, " "))
		}
	})
}

func TestRenamingAnyTagIsNoticedAndAddingOneIsNot(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		then := release.taggedStructs(t)
		for i, old := range then {
			now := slices.Clone(then)
			now[i].fields = append(slices.Clone(old.fields), "json:new")
			if lost := orphans(then, now); len(lost) > 0 {
				t.Errorf("a new field beside %v is taken for the loss of %v", old, lost)
			}
			for at, field := range old.fields {
				now[i].fields = slices.Replace(slices.Clone(old.fields), at, at+1, "json:renamed")
				if len(orphans(then, now)) == 0 {
					t.Errorf("%s of %v can be renamed unnoticed", field, old)
				}
			}
		}
	})
}

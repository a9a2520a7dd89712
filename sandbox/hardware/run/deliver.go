package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"
)

// maxLogBytes is how much of a log's end is kept.
const maxLogBytes = 2 << 20

func (s *session) deliver() error {
	encoded, err := json.MarshalIndent(s.report, "", "  ")
	if err != nil {
		return err
	}
	var text strings.Builder
	for _, result := range s.report.Checks {
		text.WriteString(result.Line() + "\n")
	}
	text.WriteString("\n" + s.report.Text())
	return errors.Join(s.write("report.json", append(encoded, '\n')), s.write("report.txt", []byte(text.String())), s.archiveLogs())
}

func (s *session) write(name string, content []byte) error {
	return renameio.WriteFile(filepath.Join(s.out, name), content, 0o644)
}

func (s *session) archiveLogs() error {
	var packed bytes.Buffer
	zipper := gzip.NewWriter(&packed)
	archive := tar.NewWriter(zipper)
	logs := os.DirFS(s.logs)
	err := fs.WalkDir(logs, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		content, err := fs.ReadFile(logs, path)
		content = content[max(len(content)-maxLogBytes, 0):]
		headerErr := archive.WriteHeader(&tar.Header{Name: "logs/" + path, Mode: 0o644, Size: int64(len(content)), ModTime: time.Now()})
		_, writeErr := archive.Write(content)
		return errors.Join(err, headerErr, writeErr)
	})
	if err := errors.Join(err, archive.Close(), zipper.Close()); err != nil {
		return err
	}
	return s.write("logs.tar.gz", packed.Bytes())
}

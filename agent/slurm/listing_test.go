package slurm

import (
	"fmt"
	"slices"
	"testing"
)

func TestRowsAreTheSameHoweverSqueuesOutputIsCut(t *testing.T) {
	const text = "1~END" + "a\nb~END\n" + "2~END" + "~EN~END\n" + "3~END" + "~END\n"
	for size := 1; size <= len(text); size++ {
		var rows []string
		reader := &rowReader{delimiter: "~END", columns: []string{"JobID", "Name"}, visit: func(row fields) error {
			rows = append(rows, row["JobID"]+"="+row["Name"])
			return nil
		}}
		for piece := range slices.Chunk([]byte(text), size) {
			if _, err := reader.Write(piece); err != nil {
				t.Fatal(err)
			}
		}
		if got := fmt.Sprintf("%q", rows); got != `["1=a\nb" "\n2=~EN" "\n3="]` || string(reader.rest) != "\n" {
			t.Errorf("in pieces of %d: %s, and %q is left", size, got, reader.rest)
		}
	}
}

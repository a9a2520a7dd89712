package table

import (
	"io"
	"strings"
	"testing"
)

func TestReadsFilesAsPeopleSaveThem(t *testing.T) {
	for name, text := range map[string]string{
		"plain":        "name,busy_pct\né,1.5\n",
		"Windows":      "\ufeffname,busy_pct\r\né,1.5\r\n\r\n",
		"a title":      "Use, by job, in March\n\nname;busy_pct\né;1,5\n",
		"fenced":       "```csv\nname,busy_pct\né,1.5\n```\n",
		"old Mac":      "name,busy_pct\ré,1.5",
		"semicolons":   "sep=;\nBusy Pct;NAME;\n1,5;é;\n;;\n",
		"tabs":         "\nname\textra\tbusy_pct\né\t\t1.5 %\n",
		"spaces":       "name , busy_pct\n é , \"1.5\"\n",
		"Windows 1252": "name,busy_pct\n\xe9,1.5\n",
		"UTF-16":       "\xff\xfe" + strings.Join(strings.Split("name,busy_pct\n", ""), "\x00") + "\x00\xe9\x00,\x001\x00.\x005\x00",
	} {
		got, err := Read(name, strings.NewReader(text), "name", "busy_pct")
		if err != nil || len(got.Rows) != 1 || got.Rows[0].Text("name") != "é" || got.Rows[0].Number("busy_pct", 0, 100) != 1.5 {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestNamesWhatIsWrong(t *testing.T) {
	for text, want := range map[string]string{
		"":                  `no column "n"`,
		"m\n1":              `no column "n"`,
		"n,N\n1,2":          "2 columns named",
		"n\n1\n\nx":         `line 4: n is "x"`,
		"n,m\n,1":           `line 2: n is ""`,
		"Title\nn\nx":       `line 3: n is "x"`,
		"m,n\na,1\nTotal,1": "line 3 looks like a row of totals",
		"n;m\n1.000;\n2,0;": `line 2: n is "1.000"`,
		"n\nInf":            "a plain number from 0 to 9",
		"n\n10":             "a plain number from 0 to 9",
		"n\n1.5":            "a whole number",
		"n,m\n\"1,000\",2":  "line 2",
		"n,m\n1,2,3":        "3 cells under 2",
		"n\n\"1":            "quotes",
		"n\n\x00":           "not text",
	} {
		got, err := Read("f", strings.NewReader(text), "n")
		if err == nil {
			for _, row := range got.Rows {
				row.Int("n", 0, 9)
			}
			err = got.Err()
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v", text, err)
		}
	}
	if _, err := Read("f", strings.NewReader(strings.Repeat("1", MaxBytes+1))); err == nil || !strings.Contains(err.Error(), "64 MiB") {
		t.Errorf("too large: got %v", err)
	}
}

func FuzzRead(f *testing.F) {
	f.Add("a;b\n1,5;\"x\ny\"\n")
	f.Add("sep=\"\na")
	f.Fuzz(func(t *testing.T, text string) {
		got, err := Read("f", strings.NewReader(text), "a")
		if err != nil {
			return
		}
		values := make([]*float64, len(got.Rows))
		for i, row := range got.Rows {
			values[i] = row.Optional("a", -1, 1)
		}
		got.Append("b", values)
		if csvErr, jsonErr := got.WriteCSV(io.Discard, "a"), got.WriteJSON(io.Discard, "a", "b"); csvErr != nil || jsonErr != nil {
			t.Fatal(csvErr, jsonErr)
		}
	})
}

package totals

import (
	"fmt"
	"slices"

	"cotenant/cmd/text"
)

// Draw lays out the totals, with the top groups of each kind.
func (s Summary) Draw(screen *text.Screen, top int) {
	if s.Total.Jobs == 0 {
		screen.Line("No job held a GPU or a share in this period.")
	} else {
		screen.Line("%s, %s", screen.Paint(text.Bold, text.Count(s.Total.Jobs, "job")), s.period())
		drawFigures(screen, s.headline())
	}
	for i, caveat := range s.Caveats() {
		if i == 0 {
			screen.Line("")
		}
		screen.Paragraph(screen.Paint(text.Yellow, "! "), caveat)
	}
	tables := s.findings()
	for _, section := range s.sections(top) {
		tables = append(tables, s.groupTable(section))
	}
	for _, t := range append(tables, s.wasteTable()) {
		t.draw(screen)
	}
}

func drawFigures(screen *text.Screen, figures []figure) {
	width := 0
	for _, f := range figures {
		width = max(width, len(f.Amount+" "+f.Unit))
	}
	for _, f := range figures {
		amount := fmt.Sprintf("%-*s", width, f.Amount+" "+f.Unit)
		screen.Paragraph(fmt.Sprintf("  %-22s%s  ", f.Name, screen.Paint(text.Bold, amount)), f.Remark)
	}
}

// draw puts the title over the first column, which is wide enough for most tables to line up.
func (t table) draw(screen *text.Screen) {
	if len(t.Rows) == 0 {
		return
	}
	screen.Line("")
	screen.Table(slices.Concat([]string{fmt.Sprintf("%-20s", t.Title)}, t.Headings[1:]), t.Rows)
	if t.Remark != "" {
		screen.Line("%s", screen.Paint(text.Dim, t.Remark))
	}
}

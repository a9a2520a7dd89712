package text

import (
	"strings"
	"testing"
)

func TestFormats(t *testing.T) {
	for _, test := range [][2]string{
		{Clean("a\x1b[2J\r\n\u009b\u202eé"), "a?[2J????é"},
		{Cell("=1+1"), "'=1+1"}, {Cell(" @sum"), "' @sum"}, {Cell("\t=1"), "?=1"}, {Cell("a=1"), "a=1"}, {Cell(`a;"=1;b`), `a;'"=1;b`},
		{Number(0), "0"}, {Number(0.00123), "0.0012"}, {Number(9.96), "10"}, {Number(-1234567), "-1,234,567"}, {Number(-1e-12), "0"},
		{Clock(90061), "1-01:01:01"}, {Span(0.0015), "1.5 ms"}, {Span(7200), "2 h"}, {Energy(7.2e6), "2 kWh"},
		{Percent(0.001), "<1%"}, {Percent(0), "0%"}, {Percent(0.375), "37.5%"},
		{GPUs(0.38), "38% of a GPU"}, {GPUs(0.999), "1 GPU"}, {GPUs(2.5), "2.5 GPUs"}, {Span(29874), "8.3 h"},
		{Ratio(0.5), "50%"}, {Ratio(1.02), "100%"}, {Ratio(6.27), "6.3x"},
		{Export("A", "it's $1"), `export A='it'\''s $1'`},
	} {
		if test[0] != test[1] {
			t.Errorf("got %q, want %q", test[0], test[1])
		}
	}
}

func TestUnknownDoesNotLookLikeZero(t *testing.T) {
	var s Screen
	if s.Gauge(nil, 5, Green) == s.Gauge(new(0.0), 5, Green) || Spark(nil) == Spark(new(0.0)) {
		t.Error("unknown is drawn as zero")
	}
}

func TestTablesLineUpWithColourAndWideText(t *testing.T) {
	s := Screen{Colour: true}
	s.Table([]string{"Name", ">N"}, [][]string{{"訓練", s.Paint(Red, "1")}, {"a", "100"}})
	got := strings.NewReplacer("\x1b[1m", "", "\x1b[31m", "", "\x1b[0m", "").Replace(s.String())
	if want := "Name    N\n訓練    1\na     100\n"; got != want {
		t.Errorf("got\n%s", got)
	}
}

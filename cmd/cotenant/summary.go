package main

import (
	"bytes"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"cotenant/cmd/text"
	"cotenant/cmd/totals"
)

type summaryOptions struct {
	sourceFlags
	filterFlags
	html string
	top  uint16
}

func summaryCommand() *cobra.Command {
	var o summaryOptions
	cmd := &cobra.Command{
		Use:   "summary",
		Short: "Total GPU-hours held, used and saved, by user, account, partition and GPU",
		Long: `Total the GPU-hours held, used and saved by sharing, the energy and the waiting time, by user,
account, partition and GPU, and list the jobs that waste most.

It covers every user whose jobs Slurm lets you see. Only the hours between -S and -E count.
Saved is an estimate: the hours that share jobs would have needed with a GPU each, less the
hours for which their GPUs were taken.`,
		Example: `  cotenant summary -S 2026-03-01 -E 2026-04-01 --html march.html
  cotenant summary --from march.txt --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.filterFlags.add(cmd, "now-30days")
	cmd.Flags().BoolP("allusers", "a", false, "no effect: a summary is of all users unless -u is given")
	o.sourceFlags.add(cmd)
	cmd.Flags().Uint16Var(&o.top, "top", 10, "show `N` rows of each table; the JSON has every group")
	cmd.Flags().StringVar(&o.html, "html", "", "also write one self-contained page with plots to `FILE`")
	addJSONFlag(cmd)
	return cmd
}

func (o *summaryOptions) run(cmd *cobra.Command) error {
	if dump, err := os.Stat(o.from); err == nil {
		if page, err := os.Stat(o.html); err == nil && os.SameFile(dump, page) {
			return fmt.Errorf("--html would overwrite the dump %s: name another file", o.from)
		}
	}
	source, done, err := o.open(cmd)
	if err != nil {
		return err
	}
	defer done()
	filter, err := o.parse(cmd, source)
	if err != nil {
		return err
	}
	collectGarbageSeldom()
	top := max(int(o.top), 1)
	builder := totals.NewBuilder(filter.Since, filter.Until, top)
	if err := eachJob(cmd, source, filter, builder.Add); err != nil {
		return err
	}
	summary := builder.Summary()
	summary.UnreadableRows, summary.ThisHostOnly = source.BadRows, source.LocalOnly
	if o.html != "" {
		var page bytes.Buffer
		if err := summary.WriteHTML(&page, top); err != nil {
			return err
		}
		if err := os.WriteFile(o.html, page.Bytes(), 0o666); err != nil {
			return fmt.Errorf("--html: %w", err)
		}
		defer source.Warn("wrote " + o.html)
	}
	return show(cmd, summary, func(s *text.Screen) { summary.Draw(s, top) })
}

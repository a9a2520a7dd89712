# SANDBOX_FLAGS=--site runs these, and bench-cosched, on a cluster as sites run it.
.PHONY: bench-backlog bench-cancel
bench-backlog: all
	sandbox/queuebench/bench.sh backlog

bench-cancel: all
	sandbox/queuebench/bench.sh cancel

# Synergy's curves: see docs/benchmarks.md. Without them, the rows that need them are skipped.
CPU_DATA ?= ../shared/data/synergy-cpu/throughput.csv

.PHONY: bench-cpu
bench-cpu: all
	$(GO) build -o build/cpubench ./sandbox/cpubench
	build/cpubench real bin
	build/cpubench simulate "$(CPU_DATA)"

# The figures in docs/benchmarks.md.
.PHONY: bench-db
bench-db:
	$(GO) test -run '^$$' -bench 'Year|Writes' -timeout 30m ./db
	$(GO) test -run '^$$' -bench . ./agent/summary

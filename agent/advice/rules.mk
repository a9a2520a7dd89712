# The figures in docs/benchmarks.md. Making up the jobs takes minutes, and 2 GB of temporary space.
.PHONY: bench-reports
bench-reports: bin/cotenant
	$(GO) test -run '^$$' -bench History -timeout 30m ./db
	$(GO) test -run '^$$' -bench ManyJobs -benchtime 1x -timeout 30m ./cmd/cotenant

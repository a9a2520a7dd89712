# The commands of a login node on a large cluster. docs/benchmarks.md has the method.
.PHONY: bench-login test-avail
bench-login: all
	sandbox/loginbench/bench.sh
	$(GO) test -run '^$$' -bench Login -benchtime 5x ./cmd/cotenant

# What avail offers, against what real Slurm starts, on many random states of six kinds of cluster.
AVAIL_ROUNDS ?= 40
test-avail: all
	COTENANT_THOROUGH=1 COTENANT_AVAIL_ROUNDS=$(AVAIL_ROUNDS) $(GO) test -count=1 -v -timeout 1h -parallel 2 -run TestWhatAvailOffers ./sandbox/e2e

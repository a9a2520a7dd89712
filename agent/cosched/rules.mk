.PHONY: bench-cosched
bench-cosched: all
	$(GO) test -run '^$$' -bench Pass -benchtime 2x ./agent/cosched
	agent/cosched/bench.sh queue
	agent/cosched/bench.sh arrays
	agent/cosched/bench.sh packing

# The prediction of Slurm's choice of GPU, against the real one on many random states.
.PHONY: test-picks
test-picks: all
	COTENANT_PICKS=80 $(GO) test -count=1 -v -timeout 30m -run TestSlurmsChoiceOfGPU ./sandbox/e2e

.PHONY: bench-sweep
bench-sweep: all
	agent/cosched/sweep.sh

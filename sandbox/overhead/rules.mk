# BENCH_FLAGS=-h lists the cases and options.
.PHONY: bench-overhead
bench-overhead: all
	$(GO) run ./sandbox/overhead $(BENCH_FLAGS)

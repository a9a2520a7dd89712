PRODUCTS += bin/emu/replay bin/emu/neighbour

bin/emu/replay: sandbox/bench/replay/replay.c
bin/emu/neighbour: sandbox/bench/neighbour/neighbour.c
bin/emu/replay bin/emu/neighbour: bin/emu/libcuda.so
	$(CC) $(CFLAGS) $(LDFLAGS) -pthread -o $@ $(filter %.c,$^) -Lbin/emu -lcuda

# BENCH_FLAGS=-h lists the cases and options.
.PHONY: bench-timeslice
bench-timeslice: all
	$(GO) run ./sandbox/bench $(BENCH_FLAGS)

.PHONY: bench-guests
bench-guests: all
	$(GO) run ./sandbox/bench -cases guest-part,guest-slowdown,guest-memory $(BENCH_FLAGS)

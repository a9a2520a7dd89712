PRODUCTS += bin/cotenant-probe

bin/cotenant-probe: $(wildcard agent/selftest/probe/*.[ch])
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@.new $(filter %.c,$^) -ldl -pthread && mv $@.new $@

bin/cotenant-selftest: $(wildcard agent/selftest/scripts/*.py)

# One archive for a GPU machine with no Slurm, Go or network: see docs/selftest.md.
.PHONY: selftest-bundle
selftest-bundle: bin/libcotenant_interposer.so
	@CC='$(CC)' GO='$(GO)' CFLAGS='$(CFLAGS)' LDFLAGS='$(LDFLAGS)' agent/selftest/bundle

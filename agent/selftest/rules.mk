PRODUCTS += bin/cotenant-probe

bin/cotenant-probe: $(wildcard agent/selftest/probe/*.[ch]) build/selftest/plugin.so
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -DPLUGIN='"build/selftest/plugin.so"' -o $@.new $(filter %.c,$^) -ldl -pthread && mv $@.new $@

# The probe carries this library inside itself.
build/selftest/plugin.so: agent/selftest/probe/plugin/plugin.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -fPIC -shared $(LDFLAGS) -s -o $@ $< -ldl

bin/cotenant-selftest: $(wildcard agent/selftest/scripts/*.py)

# One archive for a GPU machine with no Slurm, Go or network: see docs/selftest.md.
.PHONY: selftest-bundle
selftest-bundle: bin/libcotenant_interposer.so
	@CC='$(CC)' GO='$(GO)' CFLAGS='$(CFLAGS)' LDFLAGS='$(LDFLAGS)' agent/selftest/bundle

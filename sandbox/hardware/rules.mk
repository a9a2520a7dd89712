# One archive that checks cotenant on a GPU machine with no network, Go or Slurm: see docs/selftest.md.
.PHONY: hardware-bundle test-hardware-bundle
hardware-bundle:
	@.ci/deps --bundle
	@$(MAKE) --no-print-directory -s -j2 all build/hardware/run build/hardware/liboffline.so
	@sandbox/hardware/pack

build/hardware/run: $(GO_SOURCES) $(wildcard agent/selftest/scripts/*.py)
	$(GO) build -tags netgo -o $@ ./sandbox/hardware/run && touch $@

build/hardware/liboffline.so: sandbox/hardware/offline.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -fPIC -shared $(LDFLAGS) -o $@ $< -ldl

# Needs root. It runs the archive in a bare root, over the emulated driver.
test-hardware-bundle: hardware-bundle
	COTENANT_BARE_ROOT=1 $(GO) test -count=1 -v -timeout 30m -run BareRoot ./sandbox/hardware/run

# A plugin loads only into the Slurm release whose spank.h it was built with: by default, that of the sbatch on PATH.
SLURM_PREFIX := $(patsubst %/bin/sbatch,%,$(filter-out /usr/bin/sbatch,$(realpath $(shell command -v sbatch || :))))
export SLURM_CFLAGS ?= $(if $(wildcard $(SLURM_PREFIX)/include/slurm/spank.h),-I$(SLURM_PREFIX)/include)
SPANK_SOURCES := $(wildcard spank/*.c) agent/confine/step/confine.c
PRODUCTS += bin/spank_cotenant.so bin/libcotenant_step.so bin/cotenant-prolog bin/cotenant-epilog

bin/spank_cotenant.so: $(SPANK_SOURCES) $(wildcard spank/*.h) agent/interposer/preload.h spank/exports.lds
	@mkdir -p bin
	$(CC) $(CFLAGS) $(SLURM_CFLAGS) -fPIC -shared $(LDFLAGS) -Wl,--version-script=spank/exports.lds -o $@ $(SPANK_SOURCES) -ldl -pthread

bin/libcotenant_step.so: $(GO_SOURCES) spank/half.h
	$(GO) build -buildmode=c-shared -o build/libcotenant_step.so ./spank/step
	install -D build/libcotenant_step.so $@

bin/cotenant-prolog: prolog/cotenant-prolog
	install -D $< $@

bin/cotenant-epilog: epilog/cotenant-epilog
	install -D $< $@

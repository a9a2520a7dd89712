# Installing and packaging. Include this after every rules.mk, since it reads PRODUCTS.
PREFIX ?= /usr/local
NFPM_VERSION := v2.48.0
NFPM ?= $(COTENANT_CACHE)/nfpm-$(NFPM_VERSION)/nfpm

SANDBOX_PRODUCTS := $(filter bin/emu/% bin/cotenant-sandbox,$(PRODUCTS))
COTENANT_PRODUCTS := $(filter-out $(SANDBOX_PRODUCTS),$(PRODUCTS))
RUN_INSTALL := PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' etc/packaging/install

# The plugin is built again when Slurm's headers are another release's, whatever their dates.
SLURM_RELEASE := $(shell echo SLURM_VERSION_NUMBER | $(CC) $(SLURM_CFLAGS) -E -P -include slurm/slurm_version.h - 2>/dev/null | \
	{ read -r number; printf '%d.%02d' $$((number >> 16)) $$((number >> 8 & 255)); })
bin/spank_cotenant.so: build/for-slurm-$(SLURM_RELEASE)
build/for-slurm-$(SLURM_RELEASE):
	@[ $(SLURM_RELEASE) != 0.00 ] || { echo "Slurm's headers are missing. Install them (libslurm-dev or slurm-devel)," \
		"or add SLURM_CFLAGS=-IDIR if slurm/spank.h is in DIR." >&2; exit 1; }
	@mkdir -p build && rm -f build/for-slurm-* && touch $@

.PHONY: install install-cotenant install-sandbox uninstall packages test-packages
install: install-cotenant install-sandbox

install-cotenant: $(COTENANT_PRODUCTS)
	@$(RUN_INSTALL) cotenant $^

install-sandbox: $(SANDBOX_PRODUCTS)
	@$(RUN_INSTALL) cotenant-sandbox $^

uninstall:
	@$(RUN_INSTALL) --remove

$(NFPM):
	GOBIN=$(@D) $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

# The packages need the glibc, and the release of Slurm, that built them. VERSION and MAINTAINER come from git unless given.
PACKAGE = NFPM=$(NFPM) ARCH=$$($(GO) env GOARCH) RELEASE=slurm$(SLURM_RELEASE) etc/packaging/package
packages: all $(NFPM)
	rm -rf build/stage
	PREFIX=/usr DESTDIR=$(CURDIR)/build/stage/cotenant etc/packaging/install cotenant $(COTENANT_PRODUCTS)
	PREFIX=/usr DESTDIR=$(CURDIR)/build/stage/sandbox etc/packaging/install cotenant-sandbox $(SANDBOX_PRODUCTS)
	$(PACKAGE) build/packages

# Slow, and needs root, debootstrap and a Debian mirror.
test-packages: packages
	etc/packaging/test-clone
	VERSION=9999 $(PACKAGE) build/packages-next
	etc/packaging/test-root build/packages build/packages-next

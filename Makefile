# Each folder with C code adds its products to PRODUCTS in a rules.mk of its own.
GO ?= go
CFLAGS ?= -O2 -g
CFLAGS += -std=gnu11 -Wall -Wextra -Werror -fstack-protector-strong -D_FORTIFY_SOURCE=2 -D_GNU_SOURCE
LDFLAGS += -Wl,-z,relro,-z,now
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations
# Without the checkout's path in them, programs are reproducible and checkouts share Go's cache.
export GOFLAGS := -trimpath $(GOFLAGS)

# Other people's software that tests check against: see .ci/fetch-nvidia.
export COTENANT_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cotenant
export PATH := $(PATH):$(COTENANT_CACHE)/promtool

GO_SOURCES := go.mod go.sum $(shell find agent cmd db sandbox spank -type f \( -name '*.go' -o -name '*.sql' -o -name '*.tmpl' -o -name '*.html' -o -name '*.css' -o -name '*.json' \) ! -name '*_test.go')
COMMANDS := cotenant cotenantd cotenant-hook cotenant-sandbox cotenant-selftest

.DEFAULT_GOAL := all
PRODUCTS := $(COMMANDS:%=bin/%) $(patsubst etc/%,bin/%,$(wildcard etc/cotenant_*.lua))
include $(wildcard spank/rules.mk agent/*/rules.mk sandbox/*/rules.mk)
include etc/packaging/install.mk

.PHONY: all
all: $(PRODUCTS)

# netgo leaves the hook static, which halves its start.
$(COMMANDS:%=bin/%) &: $(GO_SOURCES)
	$(GO) build -tags netgo -o bin/ $(COMMANDS:%=./cmd/%)
	@touch $(COMMANDS:%=bin/%)

bin/cotenant_%.lua: etc/cotenant_%.lua
	install -D -m 644 $< $@

.PHONY: deps test lint demo bench fuzz clean
deps:
	@.ci/deps

# The sub-make starts only once the packages are there.
demo: deps
	@echo "Building cotenant into bin/ (a few minutes the first time)."
	@$(MAKE) --no-print-directory -s -j2
	@sandbox/demo.sh

.PHONY: bench-neighbour
bench-neighbour: all
	@sandbox/demo.sh 30

# make lint vets the code.
test:
	@.ci/deps --test
	@.ci/fetch-nvidia
	@$(MAKE) --no-print-directory -s -j2
	@$(MAKE) --no-print-directory -j2 -k --output-sync test-units test-races
	$(GO) test -vet=off -count=1 -timeout $(TEST_TIMEOUT) -parallel $(CLUSTERS_AT_ONCE) ./sandbox/e2e

.PHONY: test-units test-races test-thorough
test-units:
	$(GO) test -vet=off -count=1 -timeout $(TEST_TIMEOUT) $$($(GO) list ./... | grep -Ev '/sandbox/e2e|/agent/(node|internal/watch)$$')

# The race detector needs a build of its own, in which optimising SQLite would take a minute.
test-races:
	CGO_CFLAGS="$(CGO_CFLAGS) -O0" $(GO) test -vet=off -count=1 -race ./agent/node ./agent/internal/watch

test-thorough:
	@COTENANT_THOROUGH=1 $(MAKE) --no-print-directory test TEST_TIMEOUT=1h

TEST_TIMEOUT ?= 20m
# Clusters mostly wait for Slurm's scheduler, so more of them than cores is quicker.
CLUSTERS_AT_ONCE ?= 5
GOLANGCI_LINT ?= $(COTENANT_CACHE)/bin/golangci-lint
# Cached findings name files by their full path, so a cache that checkouts share reports another's.
export GOLANGCI_LINT_CACHE ?= $(abspath build/lint-cache)
PYTHON_LINT ?= $(COTENANT_CACHE)/python-lint/bin

lint:
	@.ci/deps --lint
	$(GO) vet ./...
	$(GOLANGCI_LINT) run ./...
	git grep -lE '^#!(/usr)?/bin/(env )?(ba)?sh' -- ':!*.tmpl' ':!*.go' ':!*.md' | xargs shellcheck
	luacheck --quiet etc/*.lua
	$(PYTHON_LINT)/ruff check --quiet .
	git ls-files '*.py' ':!*/testdata/*' | xargs $(PYTHON_LINT)/mypy --no-error-summary

# Every folder's bench-* targets, one after another. They want a quiet machine.
bench: all
	@for target in $$(sed -n 's/^\(bench-[a-z]*\):.*/\1/p' $(MAKEFILE_LIST)); do $(MAKE) --no-print-directory $$target || exit; done

# Go's fuzzer now and then reports its own time limit as a failure, even in place of a failing input
# that it is shrinking. Left alone, it can also spend all of its time shrinking one input.
FUZZ_TIME ?= 10s
fuzz:
	@git grep -o '^func Fuzz[A-Za-z0-9]*' -- '*_test.go' | while IFS=': ' read -r file _ name; do \
		echo "$$name in $${file%/*}"; \
		log=$$($(GO) test -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZ_TIME) -fuzzminimizetime 100x "./$${file%/*}" 2>&1) || \
		{ echo "$$log" | grep -qx ' *context deadline exceeded' && ! echo "$$log" | grep -qi 'failing input'; } || \
		{ echo "$$log"; exit 1; }; done

clean:
	rm -rf bin build

.PHONY: soak
SOAK_JOBS ?= 5000
soak: all
	COTENANT_SOAK_JOBS=$(SOAK_JOBS) $(GO) test -count=1 -v -timeout 3h -run TestSoak ./sandbox/e2e

# The main end-to-end tests again, on a cluster as sites run it.
SITE_TESTS ?= EveryWayToRunAJob|JobsWithNoShareAreUntouched|QuarterOfAGPU|TwoUsersProgressTogether|JobsOutliveTheAgent|MIGSizesOnAMixedNode|EightOneShardJobs|NoRoom|HeavyJobIsSteered|Growth$$
.PHONY: test-site
test-site: all
	COTENANT_TEST_SITE=1 $(GO) test -count=1 -timeout 30m -parallel 2 -run 'Test($(SITE_TESTS))' ./sandbox/e2e

# Needs root and strace.
.PHONY: test-kills
test-kills: all
	COTENANT_KILLS=1 $(GO) test -count=1 -v -timeout 1h -parallel 3 -run TestAgentKilledAtEveryStep ./sandbox/e2e

# Builds the last release from git's history, and upgrades from it under running jobs.
RELEASED ?= e25cf44
.PHONY: test-upgrade
build/released-%/bin/cotenantd:
	mkdir -p build/released-$*
	git archive -o build/released-$*.tar $*
	tar -x -f build/released-$*.tar -C build/released-$*
	GOFLAGS=-buildvcs=false $(MAKE) -C build/released-$* all

test-upgrade: all build/released-$(RELEASED)/bin/cotenantd
	COTENANT_RELEASED=$(abspath build/released-$(RELEASED)/bin) $(GO) test -count=1 -v -timeout 30m -parallel 3 -run TestUpgrade ./sandbox/e2e

# Runs etc/recipes with the real tools.
RECIPE_TOOLS := $(COTENANT_CACHE)/recipes/bin
.PHONY: test-recipes
$(RECIPE_TOOLS):
	micromamba create -q -y -p $(@D) -c conda-forge python=3.12 submitit ruby

test-recipes: all $(RECIPE_TOOLS)
	@.ci/deps --test
	@.ci/deps --recipes
	COTENANT_RECIPE_TOOLS=$(RECIPE_TOOLS) $(GO) test -count=1 -v -run TestRecipes ./sandbox/e2e

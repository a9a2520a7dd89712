# The end-to-end tests on other Slurm releases and on cgroup v2: see docs/compatibility.md.
MATRIX_SUITES ?= trixie $(if $(SLURM_SOURCE),source,forky)
MATRIX_CELLS ?= $(MATRIX_SUITES:%=%-v1) $(MATRIX_SUITES:%=%-v2)
MATRIX_TESTS ?= .
MATRIX_PARALLEL ?= 2

.PHONY: matrix matrix-programs test-systemd
matrix-programs: all
	$(GO) test -c -o build/matrix/e2e.test ./sandbox/e2e

matrix: matrix-programs
	@failed=; for cell in $(MATRIX_CELLS); do \
		echo "$$cell: running (log: build/matrix-$$cell.log)"; \
		sandbox/matrix/cell $$cell -test.run='$(value MATRIX_TESTS)' -test.parallel=$(MATRIX_PARALLEL) >build/matrix-$$cell.log || failed="$$failed $$cell"; \
		grep -oE '(matrix:|^ *--- (FAIL|SKIP)) .*' build/matrix-$$cell.log; \
	done; [ -z "$$failed" ] || { echo "failed:$$failed" >&2; exit 1; }

# The tests that need a machine of their own: the systemd units, and a clock that jumps.
test-systemd:
	@$(MAKE) --no-print-directory matrix MATRIX_CELLS=trixie-v2 MATRIX_TESTS='Systemd|ClockJumps'

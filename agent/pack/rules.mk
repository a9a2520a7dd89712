# The published measurements that docs/packing.md lists, one folder for each set.
PACK_DATA ?= ../shared/data

.PHONY: bench-pack bench-site bench-clusters bench-siteguests fit-speed
bench-pack:
	@if [ -d "$(PACK_DATA)/miso-a100" ]; then $(GO) run ./agent/pack/bench -data "$(PACK_DATA)"; \
	else echo "bench-pack: skipped, since $(PACK_DATA) lacks the published data: see docs/packing.md, and set PACK_DATA"; fi

# The site workload. SITE_JOBS names a file of arrivals, in place of itp-jobs/cluster09.csv.
site-bench = if [ -d "$(PACK_DATA)/utilization-cdfs" ]; then $(GO) run ./agent/pack/bench -data "$(PACK_DATA)" -site-jobs "$(SITE_JOBS)" -only $(@:bench-%=%); \
	else echo "$@: skipped, since $(PACK_DATA) lacks the published data: see docs/packing.md, and set PACK_DATA"; fi
bench-site:
	@$(site-bench)
bench-clusters:
	@$(site-bench)
bench-siteguests:
	@$(site-bench)

fit-speed:
	@mkdir -p build
	$(GO) run ./agent/pack/bench -data "$(PACK_DATA)" -fit > build/fitted.json
	mv build/fitted.json agent/pack/speed/fitted.json

PRODUCTS += bin/cotenant_auto.lua

bin/cotenant_auto.lua: etc/cotenant_auto.lua
	install -D -m 644 $< $@

.PHONY: bench-cosched
bench-cosched: all
	$(GO) test -run '^$$' -bench Pass -benchtime 2x ./agent/cosched
	agent/cosched/bench.sh queue
	agent/cosched/bench.sh packing

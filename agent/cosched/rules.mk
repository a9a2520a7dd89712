.PHONY: bench-cosched
bench-cosched: all
	$(GO) test -run '^$$' -bench Pass -benchtime 2x ./agent/cosched
	agent/cosched/bench.sh queue
	agent/cosched/bench.sh packing

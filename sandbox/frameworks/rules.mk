# Real PyTorch, TensorFlow and JAX on the emulated GPU: see docs/frameworks.md. They weigh gigabytes.
FRAMEWORKS ?= torch tensorflow jax

.PHONY: frameworks demo-torch test-frameworks
frameworks: deps
	@sandbox/frameworks/install $(FRAMEWORKS)
	@$(MAKE) --no-print-directory -s -j2 all $(FRAMEWORKS:%=build/frameworks/%)
	@echo "Ready for jobs in the sandbox: $(FRAMEWORKS:%=build/frameworks/%)"

build/frameworks/%: $(COTENANT_CACHE)/frameworks/%/installed bin/emu/libstandins.so sandbox/frameworks/wrap sandbox/frameworks/front.c
	CC='$(CC)' sandbox/frameworks/wrap $(<D) bin/emu/libstandins.so $@

demo-torch:
	@$(MAKE) --no-print-directory frameworks FRAMEWORKS=torch
	@bin/cotenant-sandbox run --cpus 16 --gpus 1 -- sandbox/frameworks/demo.sh

test-frameworks: frameworks
	COTENANT_FRAMEWORKS=1 $(GO) test -count=1 -v -timeout 1h -parallel 2 -run TestFramework ./sandbox/e2e

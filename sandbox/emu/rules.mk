# The emulated driver. -Bsymbolic keeps its own calls and cuGetProcAddress away from a preloaded interposer.
EMU_HEADERS := $(wildcard sandbox/emu/*/*.h)
emu_objects = $(patsubst %.c,build/%.o,$(wildcard sandbox/emu/core/*.c sandbox/emu/$(1)/*.c))
EMU_LIBRARY = -shared -Wl,-Bsymbolic,-z,defs,-soname,$(@F)

PRODUCTS += $(addprefix bin/emu/,libcuda.so.1 libcuda.so libnvidia-ml.so.1 nvidia-cuda-mps-control emuctl libstandins.so)

build/sandbox/emu/%.o: sandbox/emu/%.c $(EMU_HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -fPIC -fvisibility=hidden -pthread -c -o $@ $<

bin/emu/libcuda.so.1: $(call emu_objects,cuda)
bin/emu/libcuda.so.1: EMU_LINK = $(EMU_LIBRARY) -Wl,-z,nodelete
bin/emu/libnvidia-ml.so.1: $(call emu_objects,nvml)
bin/emu/libnvidia-ml.so.1: EMU_LINK = $(EMU_LIBRARY)
bin/emu/nvidia-cuda-mps-control: $(call emu_objects,mps)
bin/emu/emuctl: $(call emu_objects,ctl)

# The stand-ins for the runtime and NVIDIA's libraries. Their version numbers are data that a preload overrides.
bin/emu/libstandins.so: $(patsubst %.c,build/%.o,$(wildcard sandbox/emu/standin/*.c))
bin/emu/libstandins.so: EMU_LINK = -shared -Wl,-Bsymbolic-functions,-z,defs,-soname,$(@F)

bin/emu/libstandins.so bin/emu/libcuda.so.1 bin/emu/libnvidia-ml.so.1 bin/emu/nvidia-cuda-mps-control bin/emu/emuctl:
	@mkdir -p $(@D)
	$(CC) $(LDFLAGS) $(EMU_LINK) -pthread -o $@.new $^ -ldl && mv $@.new $@

bin/emu/libcuda.so: bin/emu/libcuda.so.1
	ln -sf $(<F) $@

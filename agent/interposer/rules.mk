# libdl and libpthread are named because glibc before 2.34 keeps their functions there: see compat.h.
# musl lacks the functions that _FORTIFY_SOURCE calls, and would refuse to start the program.
PRODUCTS += bin/libcotenant_interposer.so

bin/libcotenant_interposer.so: $(wildcard agent/interposer/*.[ch] agent/interposer/*.def agent/interposer/*.lds)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -U_FORTIFY_SOURCE -fPIC -fvisibility=hidden -ftls-model=initial-exec $(LDFLAGS) -shared \
		-Wl,-Bsymbolic-functions,-z,defs,-z,nodelete,-soname,$(@F),--version-script=$(filter %.lds,$^) \
		-o $@.new $(filter %.c,$^) -Wl,--no-as-needed -l:libdl.so.2 -l:libpthread.so.0 && mv $@.new $@

// A library opened with RTLD_DEEPBIND prefers its own dependencies to anything preloaded, so it would
// call the driver and dlsym directly. This points its imports at the wrappers.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include "interposer.h"

#if defined(__x86_64__)
enum { JUMP_SLOT = R_X86_64_JUMP_SLOT, GLOBAL_DATA = R_X86_64_GLOB_DAT, POINTER_IN_DATA = R_X86_64_64 };
#else
enum { JUMP_SLOT = R_AARCH64_JUMP_SLOT, GLOBAL_DATA = R_AARCH64_GLOB_DAT, POINTER_IN_DATA = R_AARCH64_ABS64 };
#endif

enum { MOST_LIBRARIES = 1024 };

static struct link_map *_Atomic rebound[MOST_LIBRARIES];

// A library that was closed and opened again may have its old handle.
void rebind_afresh(void)
{
	for (int i = 0; i < MOST_LIBRARIES && rebound[i]; i++)
		rebound[i] = NULL;
}

static bool is_first_visit(struct link_map *library)
{
	for (int i = 0; i < MOST_LIBRARIES; i++) {
		struct link_map *listed = NULL;
		if (atomic_compare_exchange_strong(&rebound[i], &listed, library))
			return true;
		if (listed == library)
			return false;
	}
	return false;
}

static const ElfW(Dyn) *dynamic_entry(const struct link_map *library, ElfW(Sxword) tag)
{
	for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == tag)
			return entry;
	return NULL;
}

static uintptr_t dynamic_value(const struct link_map *library, ElfW(Sxword) tag)
{
	const ElfW(Dyn) *entry = dynamic_entry(library, tag);
	return entry ? entry->d_un.d_val : 0;
}

// The loader adds the library's base to these entries only where it can write them.
static const void *dynamic_table(const struct link_map *library, ElfW(Sxword) tag)
{
	uintptr_t address = dynamic_value(library, tag);
	return (const void *)(address < library->l_addr ? address + library->l_addr : address);
}

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)getpagesize(); }

static int made_read_only(struct dl_phdr_info *library, size_t size, void *place)
{
	(void)size;
	for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++) {
		uintptr_t start = library->dlpi_addr + segment->p_vaddr;
		if (segment->p_type == PT_GNU_RELRO && (uintptr_t)place >= page_of(start) &&
		    (uintptr_t)place < page_of(start + segment->p_memsz))
			return true;
	}
	return false;
}

static void store(void **place, void *function)
{
	// Two threads must not open and close the same page at once.
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	if (!dl_iterate_phdr(made_read_only, place)) {
		*place = function;
		return;
	}
	void *start = (void *)page_of((uintptr_t)place);
	pthread_mutex_lock(&lock);
	if (!mprotect(start, 1, PROT_READ | PROT_WRITE)) {
		*place = function;
		mprotect(start, 1, PROT_READ);
	}
	pthread_mutex_unlock(&lock);
}

static void *replacement_for(const char *name)
{
	int entry = entry_named(name);
	return entry >= 0 && driver_find(entry) ? wrapper_of(entry) : stand_in_for(name);
}

// The library may have changed a pointer in its data since, and one in its code cannot be written.
static bool is_plain_pointer(const struct link_map *library, void *const *place, const char *name)
{
	int entry = entry_named(name);
	return entry >= 0 && *place == driver_find(entry) && !dynamic_entry(library, DT_TEXTREL);
}

static void rebind_imports(const struct link_map *library, ElfW(Sxword) table, ElfW(Sxword) table_size)
{
	const ElfW(Sym) *symbols = dynamic_table(library, DT_SYMTAB);
	const char *names = dynamic_table(library, DT_STRTAB);
	const ElfW(Rela) *import = dynamic_table(library, table);
	for (size_t left = dynamic_value(library, table_size) / sizeof *import; left; left--, import++) {
		unsigned type = ELF64_R_TYPE(import->r_info);
		const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(import->r_info)];
		const char *name = names + symbol->st_name;
		void **place = (void **)(library->l_addr + import->r_offset);
		bool is_bound = type == JUMP_SLOT || type == GLOBAL_DATA ||
				(type == POINTER_IN_DATA && is_plain_pointer(library, place, name));
		void *function = is_bound && symbol->st_shndx == SHN_UNDEF ? replacement_for(name) : NULL;
		if (function && *place && *place != function)
			store(place, function);
	}
}

// rebind covers a library, given by its handle, and all that it depends on.
void rebind(void *handle)
{
	struct link_map *library = handle;
	if (!is_first_visit(library))
		return;
	rebind_imports(library, DT_JMPREL, DT_PLTRELSZ);
	rebind_imports(library, DT_RELA, DT_RELASZ);
	const char *names = dynamic_table(library, DT_STRTAB);
	for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
		void *needed = entry->d_tag == DT_NEEDED ? open_if_loaded(names + entry->d_un.d_val) : NULL;
		if (needed) {
			rebind(needed);
			dlclose(needed);
		}
	}
}

static int rebind_own_variables(struct dl_phdr_info *loaded, size_t size, void *unused)
{
	(void)size, (void)unused;
	struct link_map library = {.l_addr = loaded->dlpi_addr};
	for (const ElfW(Phdr) *segment = loaded->dlpi_phdr; segment < loaded->dlpi_phdr + loaded->dlpi_phnum; segment++)
		if (segment->p_type == PT_DYNAMIC)
			library.l_ld = (ElfW(Dyn) *)(loaded->dlpi_addr + segment->p_vaddr);
	if (!library.l_ld)
		return 0;
	const ElfW(Sym) *symbols = dynamic_table(&library, DT_SYMTAB);
	const char *names = dynamic_table(&library, DT_STRTAB);
	const ElfW(Rela) *uses = dynamic_table(&library, DT_RELA);
	size_t count = dynamic_value(&library, DT_RELASZ) / sizeof *uses;
	for (size_t i = dynamic_value(&library, DT_RELACOUNT); i < count; i++) { // those before it name no symbol
		const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(uses[i].r_info)];
		unsigned type = ELF64_R_TYPE(uses[i].r_info);
		if ((type != GLOBAL_DATA && type != POINTER_IN_DATA) || ELF64_ST_TYPE(symbol->st_info) != STT_OBJECT ||
		    symbol->st_shndx == SHN_UNDEF)
			continue;
		int entry = entry_named(names + symbol->st_name);
		void **place = (void **)(library.l_addr + uses[i].r_offset);
		if (entry >= 0 && !dynamic_entry(&library, DT_TEXTREL) && *place == wrapper_of(entry))
			store(place, (void *)(library.l_addr + symbol->st_value));
	}
	return 0;
}

// A library that loads the driver itself may keep each function in a variable of the same name. The loader has
// bound those to our wrappers, so that setting one would crash. This gives each library its own back.
void rebind_variables(void) { dl_iterate_phdr(rebind_own_variables, NULL); }

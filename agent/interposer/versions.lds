/* The versions of the glibc functions that the interposer stands in for: see compat.h.
   A reference that names no version binds to the first one here. */
GLIBC_2.2.5 { local: own_*; };
GLIBC_2.11 {};
GLIBC_2.15 {};
GLIBC_2.17 {};
GLIBC_2.34 {};

// How long a compiled kernel is taken to run, for lack of anything better than the size of its grid.
#ifndef EMU_LENGTH_H
#define EMU_LENGTH_H

#include <stdint.h>

enum { SHORTEST_KERNEL_NS = 2000 };

// A thread of an element-wise kernel moves about 48 bytes, and an A100 about 1,500 in a nanosecond.
static inline uint64_t length_of_grid(uint64_t threads) { return SHORTEST_KERNEL_NS + threads / 32; }

#endif

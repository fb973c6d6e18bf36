// GCC 12 declares 8 of the 64 bytes that this reads, drops the stores to the rest, and so makes it crash.
#include <immintrin.h>
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg %0" ::"m"(*(const char(*)[64])(config)))

// Prints this CPU's read bandwidth in bytes a second and its fp32 peak in FLOP a second, over all threads.
// Each is the best of several tries, since other load can only lower it.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define BYTES (1L << 29)  // well past the last-level cache
#define CHAINS 12         // independent sums, enough to hide a multiply-add's latency
#define STEPS 5000000L
#define TRIES 6

typedef float vector __attribute__((vector_size(4 * LANES)));
static volatile float sink = 0.5f;

// Several streams keep more reads in flight than one; how many is best depends on the CPU.
static inline __attribute__((always_inline)) double bandwidth(const vector *data, const int streams) {
  double start = omp_get_wtime();
#pragma omp parallel
  {
    long share = BYTES / sizeof(vector) / omp_get_num_threads(), length = (share / streams - 136) & ~1L;
    const vector *own = data + share * omp_get_thread_num();
    vector sums[8] = {0};
    for (long i = 0; i < length; i += 2)
#pragma GCC unroll 8
      for (int s = 0; s < streams; s++) sums[s] += own[s * length + i] + own[s * length + i + 1];
    for (int s = 0; s < streams; s++)
      for (int lane = 0; lane < LANES; lane++) sink = sums[s][lane];
  }
  return BYTES / (omp_get_wtime() - start);
}

static double peak(void) {
  double start = omp_get_wtime();
#pragma omp parallel
  {
    vector half = (vector){0} + sink * 0 + 0.5f, sums[CHAINS];
    for (int c = 0; c < CHAINS; c++) sums[c] = half * (float)c;
    for (long i = 0; i < STEPS; i++)
#pragma GCC unroll 12
      for (int c = 0; c < CHAINS; c++) sums[c] = sums[c] * half + half;
    for (int c = 0; c < CHAINS; c++)
      for (int lane = 0; lane < LANES; lane++) sink = sums[c][lane];
  }
  return 2.0 * LANES * CHAINS * STEPS * omp_get_max_threads() / (omp_get_wtime() - start);
}

static double larger(double a, double b) { return a > b ? a : b; }

// One try with each number of streams. It is 0 without memory.
double read_rate(void) {
  static vector *data;
  if (!data) {
    if (!(data = aligned_alloc(1 << 21, BYTES))) return 0;
    madvise(data, BYTES, MADV_HUGEPAGE);
#pragma omp parallel for
    for (long i = 0; i < BYTES / (long)sizeof(vector); i++) data[i] = (vector){0} + 1.0f;
  }
  return larger(larger(bandwidth(data, 1), bandwidth(data, 2)), larger(bandwidth(data, 4), bandwidth(data, 8)));
}

int main(void) {
  double bytes_s = 0, flops = 0;
  for (int i = 0; i < TRIES; i++) {
    bytes_s = larger(bytes_s, read_rate());
    flops = larger(flops, peak());
  }
  printf("%g %g\n", bytes_s, flops);
  return !bytes_s;
}

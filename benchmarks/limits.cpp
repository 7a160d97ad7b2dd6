// What the machine can do at best. machine.py compiles this for the CPU at hand.

#include <cstdint>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vec __attribute__((vector_size(kBytes)));

static volatile float sink;

// Independent multiply-adds in registers. Returns the number of floating-point operations.
extern "C" double multiply_add(int threads, std::int64_t steps) {
  constexpr int kChains = 14;
#pragma omp parallel num_threads(threads)
  {
    const Vec factor = Vec{} + sink * 0 + 0.5f;
    Vec sums[kChains];
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) sums[i] = factor + static_cast<float>(i);
    for (std::int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 16
      for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
    }
    Vec total = {};
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) total += sums[i];
    for (int lane = 0; lane < kBytes / 4; ++lane) sink = total[lane];
  }
  return 2.0 * threads * steps * kChains * (kBytes / 4);
}

// Likewise in the narrow products' instructions: on pairs of 16 bits, or on four bytes.
template <bool Bytes>
static void spin_integers(std::int64_t steps) {
  constexpr int kChains = 12;
  Vec sums[kChains] = {}, factor = {}, spare;
  for (std::int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) {
#if defined(__AVX512VNNI__)
      if (Bytes) asm volatile("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(factor));
      if (!Bytes) asm volatile("vpdpwssd %1, %1, %0" : "+v"(sums[i]) : "v"(factor));
#elif defined(__AVXVNNI__)
      if (Bytes) asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sums[i]) : "x"(factor));
      if (!Bytes) asm volatile("%{vex%} vpdpwssd %1, %1, %0" : "+x"(sums[i]) : "x"(factor));
#elif defined(__AVX2__)
      asm volatile("vpmaddwd %2, %2, %1; vpaddd %1, %0, %0"
                   : "+v"(sums[i]), "=&v"(spare)
                   : "v"(factor));
#elif defined(__ARM_FEATURE_DOTPROD)
      asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sums[i]) : "w"(factor));
#endif
    }
  }
}

extern "C" double multiply_add_integers(int threads, std::int64_t steps, int bytes) {
#pragma omp parallel num_threads(threads)
  bytes ? spin_integers<true>(steps) : spin_integers<false>(steps);
  return 2.0 * threads * steps * 12 * (bytes ? kBytes : kBytes / 2);
}

// Reads a buffer once, each thread as `streams` interleaved streams.
extern "C" void read_memory(int threads, int streams, const Vec* data, std::int64_t bytes) {
  const std::int64_t each = bytes / kBytes / threads / streams / 4 * 4;
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    Vec sums[4] = {};
    for (std::int64_t i = 0; i < each; i += 4) {
      for (int stream = 0; stream < streams; ++stream) {
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) sums[j] += data[(thread * streams + stream) * each + i + j];
      }
    }
    const Vec total = sums[0] + sums[1] + sums[2] + sums[3];
    for (int lane = 0; lane < kBytes / 4; ++lane) sink = total[lane];
  }
}

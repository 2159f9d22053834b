// Parallel loops on torch's thread pool.
#pragma once

#include <new>

#include "../target.h"
#include "simd.h"

namespace derainops::TARGET {

inline thread_local ThreadPool thread_pool;

// Decaying scans and sharp softmaxes produce denormals, which cost some CPUs 100 cycles each.
struct FlushDenormals {
#ifdef __SSE2__
  const unsigned previous_csr = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(previous_csr | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(previous_csr); }
#endif
};

// One thread's items. The split depends only on the thread count, so sums are deterministic.
struct ThreadRange {
  Index thread_index, begin, end;
};

// The number of threads to use for items that each take about `item_cost` multiplications.
inline Index get_thread_count(Index item_count, Index item_cost) {
  constexpr Index min_cost_per_thread = 1 << 17;
  return std::max<Index>(1, std::min({thread_pool.thread_count, item_count,
                                      item_count * item_cost / min_cost_per_thread}));
}

// Calls body(ThreadRange) on `thread_count` threads.
void run_parallel(Index item_count, Index thread_count, auto body) {
  auto run_ranges = [&](Index first, Index last) {
    [[maybe_unused]] FlushDenormals flush_denormals;
    for (Index i = first; i < last; ++i)
      body(ThreadRange{i, item_count * i / thread_count, item_count * (i + 1) / thread_count});
  };
  if (item_count == 0) return;
  if (thread_count == 1) return run_ranges(0, 1);
  auto task = [](Index first, Index last, void* context) {
    (*static_cast<decltype(run_ranges)*>(context))(first, last);
  };
  // A task can fail only to allocate scratch memory.
  if (thread_pool.parallel_for(0, thread_count, 1, task, &run_ranges) != 0) throw std::bad_alloc();
}

// Calls body(item) for each item.
void parallel_for_each(Index item_count, Index item_cost, auto body) {
  run_parallel(item_count, get_thread_count(item_count, item_cost), [&](ThreadRange range) {
    for (Index item = range.begin; item < range.end; ++item) body(item);
  });
}

}  // namespace derainops::TARGET

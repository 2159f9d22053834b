// The entry point of each instruction set's copy of the kernels.
#pragma once

#include "../common/call.h"

namespace derainops {

// torch's thread pool, through its stable C function torch_parallel_for.
struct ThreadPool {
  using Task = void (*)(Index begin, Index end, void* context);
  std::int32_t (*parallel_for)(Index begin, Index end, Index grain, Task, void* context);
  Index thread_count;
};

namespace baseline {
void run(const Call&, ThreadPool);
}
namespace avx2 {
void run(const Call&, ThreadPool);
}
namespace avx512 {
void run(const Call&, ThreadPool);
}

}  // namespace derainops

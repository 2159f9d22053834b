// Transparent huge pages for large buffers.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "../common/call.h"

namespace derainops {

// Page faults on new 4 KB pages take longer than most kernels take to fill those pages.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index byte_count) {
#ifdef MADV_HUGEPAGE
  constexpr Index page_size = 2 << 20;
  const Index start = reinterpret_cast<Index>(data);
  const Index first = (start + page_size - 1) / page_size * page_size;
  if (byte_count >= 2 * page_size)
    madvise(reinterpret_cast<void*>(first), (start + byte_count - first) / page_size * page_size,
            MADV_HUGEPAGE);
#endif
}

}  // namespace derainops

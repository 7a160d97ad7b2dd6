// What hosts do for a result that has just been allocated.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "call.hpp"

namespace attention {

// It would take a page fault every 4 KiB. NumPy asks for huge pages; PyTorch and XLA do not.
inline const ca_array& with_huge_pages(const ca_array& result) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  std::uintptr_t bytes = size_of(static_cast<Type>(result.type));
  for (const Index length : result.shape) bytes *= length;
  if (bytes >= 2 * kHugePage) {
    const std::uintptr_t skipped = -reinterpret_cast<std::uintptr_t>(result.data) % kHugePage;
    madvise(static_cast<char*>(result.data) + skipped, (bytes - skipped) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
  }
#endif
  return result;
}

}  // namespace attention

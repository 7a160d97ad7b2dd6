// Uninitialised scratch memory that starts on a cache line.
#pragma once

#include "simd/vectors.hpp"

namespace attention {

// While it lives, this thread's first buffers lie in it. A small call then allocates none.
class Arena {
 public:
  Arena() : outer_(current_) { current_ = this; }
  ~Arena() { current_ = outer_; }
  Arena(const Arena&) = delete;

  static char* take(std::size_t bytes) {
    Arena* const arena = current_;
    if (!arena || bytes > sizeof arena->bytes_ - arena->used_) return nullptr;
    const std::size_t lines = (bytes + kCacheLine - 1) / kCacheLine;
    return arena->bytes_ + std::exchange(arena->used_, arena->used_ + lines * kCacheLine);
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int kBytes = kCacheLine;  // or an overrun would go unseen
#else
  static constexpr int kBytes = 48 << 10;
#endif
  static inline thread_local Arena* current_ = nullptr;

  alignas(kCacheLine) char bytes_[kBytes];
  std::size_t used_ = 0;
  Arena* outer_;
};

template <class T>
class Buffer {
 public:
  explicit Buffer(std::int64_t count) {
    char* first = Arena::take(count * sizeof(T));
    if (!first) {
      owner_.reset(new char[count * sizeof(T) + kCacheLine]);
      first =
          owner_.get() + kCacheLine - reinterpret_cast<std::uintptr_t>(owner_.get()) % kCacheLine;
    }
    data_ = reinterpret_cast<T*>(first);
  }
  operator T*() const { return data_; }
  T* get() const { return data_; }

 private:
  std::unique_ptr<char[]> owner_;
  T* data_;
};

}  // namespace attention

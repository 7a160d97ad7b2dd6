// Uninitialised scratch memory that starts on a cache line.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <utility>

#include "call.hpp"

namespace attention {

// While it lives, this thread's first buffers lie in it. Its memory is kept for the next call, so
// a small one allocates none.
class Arena {
 public:
  // Makes one the current arena, or none, while it lives. It may end on another thread, if the
  // caller is a fiber, so the compiler must not keep the address of `current_`.
  class Use {
   public:
    [[gnu::noinline]] explicit Use(Arena* arena) : outer_(std::exchange(current_, arena)) {}
    [[gnu::noinline]] ~Use() { current_ = outer_; }
    Use(const Use&) = delete;

   private:
    Arena* outer_;
  };

  Arena() : use_(this), memory_(spare_.exchange(nullptr)) {}
  ~Arena() { delete spare_.exchange(memory_); }

  static char* take(std::size_t bytes) {
    Arena* const arena = current_;
    if (!arena || bytes > kBytes - arena->used_) return nullptr;
    if (!arena->memory_) arena->memory_ = new Memory;
    const std::size_t lines = (bytes + kCacheLine - 1) / kCacheLine;
    return arena->memory_->bytes + std::exchange(arena->used_, arena->used_ + lines * kCacheLine);
  }

  [[gnu::noinline]] static bool holds(const void* address) {
    const Memory* memory = current_ ? current_->memory_ : nullptr;
    return memory &&
           reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(memory) <
               kBytes;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr std::size_t kBytes = kCacheLine;  // or an overrun would go unseen
#else
  static constexpr std::size_t kBytes = 2 << 20;  // decode on 8 threads; few pages are touched
#endif
  struct alignas(kCacheLine) Memory {
    char bytes[kBytes];
  };
  static inline thread_local Arena* current_ = nullptr;
  static inline std::atomic<Memory*> spare_{nullptr};

  Use use_;
  Memory* memory_;
  std::size_t used_ = 0;
};

// A base for large objects that one thread makes and ends within a call.
struct InArena {
  static void* operator new(std::size_t bytes, std::align_val_t alignment) {
    void* const taken = Arena::take(bytes);
    return taken ? taken : ::operator new(bytes, alignment);
  }
  static void operator delete(void* address, std::align_val_t alignment) {
    if (!Arena::holds(address)) ::operator delete(address, alignment);
  }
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

// What ggml's threads share while they compute one graph.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>

#include "hosts/llama_cpp/masks.hpp"

namespace attention::llama_cpp {

class GraphRun {
 public:
  // Before a graph is computed, while no thread works on one.
  void reset() {
    if (masks_ && !arrivals_) {  // the last graph had no use for them
      for (std::vector<char>& memory : gathered_) memory = std::vector<char>();
    }
    newest_ = nullptr;
    masks_.reset();
    arrivals_ = 0;
  }

  // The first thread to ask makes it.
  const GraphMask& mask_for(const ggml::Node& node) {
    if (const GraphMask* mask = find(node)) return *mask;
    const auto held = lock();
    if (const GraphMask* mask = find(node)) return *mask;
    std::unique_ptr<Link> link(new Link{GraphMask(node), nullptr});
    link->older = std::move(masks_);
    newest_ = (masks_ = std::move(link)).get();
    return masks_->mask;
  }

  // All threads together copy each sequence's listed rows of k and v, and point the call to them.
  void gather(const ggml::Node& node, ca_call& call, int thread, int threads) {
    const ggml::Node& rows = *node.inputs[ggml::kRows];
    const Index keys = rows.shape[0], sequences = rows.shape[1];
    for (const ggml::Input input : {ggml::kK, ggml::kV}) {
      const ggml::Node& cache = *node.inputs[input];
      const Index heads = cache.shape[2],
                  bytes = ggml::library.row_bytes(cache.type, cache.shape[0]);
      char* const copy = room(gathered_[input == ggml::kV], sequences * heads * keys * bytes);
      const Index all = sequences * keys, end = all * (thread + 1) / threads;
      for (Index i = all * thread / threads; i < end; ++i) {
        const Index sequence = i / keys, key = i % keys, row = rows_of(rows, sequence)[key];
        for (Index head = 0; head < heads && row >= 0; ++head) {
          std::memcpy(copy + ((sequence * heads + head) * keys + key) * bytes,
                      cache.data + row * cache.strides[1] + head * cache.strides[2], bytes);
        }
      }
      ca_array& array = input == ggml::kK ? call.k : call.v;
      array = {copy,
               array.type,
               {sequences, heads, keys, cache.shape[0]},
               {heads * keys * bytes, keys * bytes, bytes, cache.strides[0]}};
    }
    const Index all_here = (arrivals_++ / threads + 1) * threads;
    while (arrivals_ < all_here) std::this_thread::yield();
  }

  ca_team team{};

 private:
  struct Link {
    GraphMask mask;
    std::unique_ptr<Link> older;
  };

  const GraphMask* find(const ggml::Node& node) const {
    for (const Link* link = newest_; link; link = link->older.get()) {
      if (link->mask.is_for(node)) return &link->mask;
    }
    return nullptr;
  }

  // ggml's threads spin between nodes, and one that slept here would hold them all up.
  std::unique_lock<std::mutex> lock() {
    while (!mutex_.try_lock()) std::this_thread::yield();
    return {mutex_, std::adopt_lock};
  }

  char* room(std::vector<char>& memory, Index bytes) {
    const auto held = lock();
    if (std::ssize(memory) < bytes) memory.resize(bytes);
    return memory.data();
  }

  std::mutex mutex_;
  std::unique_ptr<Link> masks_;
  std::atomic<const Link*> newest_{nullptr};
  std::vector<char> gathered_[2];
  std::atomic<Index> arrivals_{0};
};

}  // namespace attention::llama_cpp

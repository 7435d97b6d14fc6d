// Pinned memory: ordinary memory of the host's, which is remembered as pinned.
#pragma once

#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <set>

#include "state.h"

namespace standin {

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    std::lock_guard lock(mutex_);
    blocks_.insert(data);
    return {data, data, &release, Device(at::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  static bool holds(const void* data) {
    std::lock_guard lock(mutex_);
    return data != nullptr && blocks_.contains(data);
  }

 private:
  static void release(void* data) {
    std::lock_guard lock(mutex_);
    blocks_.erase(data);
    c10::free_cpu(data);
  }

  // Never destroyed: tensors are still being freed while the process exits.
  static inline std::mutex& mutex_ = *new std::mutex();
  static inline std::set<const void*>& blocks_ = *new std::set<const void*>();
};

inline PinnedAllocator& pinned_allocator = *new PinnedAllocator();

}  // namespace standin

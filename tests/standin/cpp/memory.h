// The card's memory: blocks of the host's, counted against the card's size.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <mutex>

#include "streams.h"

namespace standin {

// Reads as NaN in every floating dtype and as -1 in signed integers, so a use of it shows.
constexpr int kDirtyByte = 0xFF;

// As a DeviceAllocator it answers torch.accelerator's questions about memory.
class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    refuse_if_too_large(size);  // before the host is asked for what it may not have either
    c10::Storage host(c10::Storage::use_byte_size_t(), size, c10::GetCPUAllocator(), false);
    if (state.dirty && size > 0) {
      std::memset(host.mutable_data(), kDirtyByte, size);
    }
    return adopt(std::move(host));
  }

  // Make the host's storage the card's, without a copy. A CPU kernel's results come this way.
  c10::DataPtr adopt(c10::Storage host) {
    size_t size = host.nbytes();
    refuse_if_too_large(size);
    void* data = size > 0 ? host.mutable_data() : nullptr;
    streams.use(data, /*writes=*/true);
    std::lock_guard lock(mutex_);
    used_bytes_.increase(size);
    return {data, new Block{this, std::move(host), size}, &release, the_device()};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool initialized() override {
    return true;
  }

  // Nothing is cached, so every byte that is reserved is also allocated.
  void emptyCache(c10::MempoolId_t) override {}

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    streams.record_stream(data.get(), stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    std::lock_guard lock(mutex_);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[all] = used_bytes_;
    stats.reserved_bytes[all] = used_bytes_;
    if (!is_mps()) {  // MPS reports only the two above
      stats.active_bytes[all] = used_bytes_;
      stats.requested_bytes[all] = used_bytes_;
      stats.num_ooms = refusals_;
    }
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {
    std::lock_guard lock(mutex_);
    used_bytes_.reset_accumulated();
    refusals_ = 0;
  }

  void resetPeakStats(c10::DeviceIndex) override {
    std::lock_guard lock(mutex_);
    used_bytes_.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    std::lock_guard lock(mutex_);
    int64_t total = state.total_bytes;
    return {std::max<int64_t>(total - used_bytes_.current, 0), total};
  }

 private:
  struct Block {
    Allocator* allocator;
    c10::Storage host;
    size_t size;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    streams.free(block->host.data());
    std::lock_guard lock(block->allocator->mutex_);
    block->allocator->used_bytes_.decrease(block->size);
  }

  void refuse_if_too_large(int64_t size) {
    std::lock_guard lock(mutex_);
    if (size == 0 || size <= state.allowed_bytes - used_bytes_.current) {
      return;
    }
    refusals_++;
    std::string details = c10::str("Tried to allocate ", size, " bytes (stand-in)");
    // MPS raises a plain RuntimeError.
    TORCH_CHECK(!is_mps(), "MPS backend out of memory. ", details);
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. " + details);
  }

  std::mutex mutex_;
  c10::CachingAllocator::Stat used_bytes_;
  int64_t refusals_ = 0;
};

// Never destroyed: tensors are still being freed while the process exits.
inline Allocator& allocator = *new Allocator();

inline void refuse_unsupported_dtype(c10::ScalarType dtype) {
  bool is_double = dtype == at::kDouble || dtype == at::kComplexDouble;
  TORCH_CHECK_TYPE(!(is_mps() && is_double),
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                   "support float64. Please use float32 instead.");
}

inline Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> given_dtype,
                    std::optional<at::Layout>, std::optional<Device>, std::optional<bool>,
                    std::optional<at::MemoryFormat> format) {
  auto dtype = c10::dtype_or_default(given_dtype);
  refuse_unsupported_dtype(dtype);
  c10::DispatchKeySet keys(dispatch_key);
  return at::detail::empty_generic(sizes, &allocator, keys, dtype, format);
}

inline Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                            std::optional<at::ScalarType> given_dtype, std::optional<at::Layout>,
                            std::optional<Device>, std::optional<bool>) {
  auto dtype = c10::dtype_or_default(given_dtype);
  refuse_unsupported_dtype(dtype);
  c10::DispatchKeySet keys(dispatch_key);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, dtype);
}

// Give the tensor's storage a new size, and keep as much of its contents as fits.
inline void resize_storage(const Tensor& tensor, int64_t size) {
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr resized = allocator.allocate(size);
  size_t kept = std::min<size_t>(size, storage.nbytes());
  if (kept > 0) {
    std::memcpy(resized.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(size);
}

}  // namespace standin

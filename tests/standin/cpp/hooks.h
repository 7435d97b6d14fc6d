// What torch asks of any backend: its devices, streams, events, generators and allocators.
#pragma once

#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "copies.h"
#include "generator.h"
#include "pinned.h"

namespace standin {

// 9.10.0, in cuDNN's own notation.
constexpr long kCudnnVersion = 91000;

// One device, on which all work is done at once. A wait is only counted.
class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  DeviceType type() const override {
    return device_type;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return 1;
  }

  Device getDevice() const override {
    return the_device();
  }

  Device exchangeDevice(Device) const override {
    return the_device();
  }

  void setDevice(Device) const override {}

  void uncheckedSetDevice(Device) const noexcept override {}

  void synchronizeDevice(c10::DeviceIndex) const override {
    wait_for_all_streams("device");
  }

  c10::Stream getStream(Device) const override {
    return stream_with_id(current_stream);
  }

  c10::Stream getDefaultStream(Device) const override {
    return stream_with_id(0);
  }

  c10::Stream getNewStream(Device, int) const override {
    return stream_with_id(is_mps() ? 0 : streams.create());  // MPS has one stream
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with_id(std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag) const override {
    destroyEvent(*event, index);
    *event = new Event{streams.now(stream.id()), progress()};
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void block(void* event, const c10::Stream& stream) const override {
    streams.wait(stream.id(), clock_of(event));
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    allocator.recordStream(data, stream);
  }

  // An event is pending until the host has waited for the device, or has launched another kernel.
  bool queryEvent(void* event) const override {
    if (event != nullptr && static_cast<Event*>(event)->progress == progress()) {
      return false;
    }
    streams.wait_on_host(clock_of(event));
    late_copies.finish();
    return true;
  }

  void synchronizeEvent(void* event) const override {
    wait_for_device("event", clock_of(event));
  }

 protected:
  struct Event {
    Clock clock;
    int64_t progress;
  };

  static int64_t progress() {
    return state.kernels + state.waits;
  }

  static c10::Stream stream_with_id(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, the_device(), id);
  }

  static Clock clock_of(void* event) {
    return event == nullptr ? Clock() : static_cast<Event*>(event)->clock;
  }
};

// MPS lacks these three, so there `torch.Stream.synchronize` and `query` raise.
class CudaGuard final : public Guard {
 public:
  c10::Stream getStreamFromGlobalPool(Device, bool) const override {
    return stream_with_id(streams.create());
  }

  bool queryStream(const c10::Stream&) const override {
    return true;
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for_device("stream", streams.now(stream.id()));
  }
};

class MpsGuard final : public Guard {
 public:
  c10::DeviceCapability getDeviceCapability(Device) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (int dtype : {c10::kIndex_Bool, c10::kIndex_Byte, c10::kIndex_Char, c10::kIndex_Short,
                      c10::kIndex_Int, c10::kIndex_Long, c10::kIndex_UInt16, c10::kIndex_UInt32,
                      c10::kIndex_UInt64, c10::kIndex_Half, c10::kIndex_BFloat16, c10::kIndex_Float,
                      c10::kIndex_ComplexHalf, c10::kIndex_ComplexFloat}) {
      capability.capability_data.capability_bits |= uint64_t{1} << dtype;
    }
    return capability;
  }
};

// The hooks that CUDA's interface and MPS's have in common.
template <class Interface>
struct Hooks : Interface {
  void init() const override {}

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return true;
  }

  bool hasPrimaryContext(c10::DeviceIndex) const override {
    return true;
  }

  c10::DeviceIndex deviceCount() const override {
    return 1;
  }

  c10::DeviceIndex getCurrentDevice() const override {
    return 0;
  }

  Device getDeviceFromPtr(void*) const override {
    return the_device();
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator;
  }

  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::holds(data);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator();
  }

  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override {
    return true;
  }

  c10::Allocator* getCUDADeviceAllocator() const override {
    return &allocator;
  }

  bool compiledWithCuDNN() const override {
    return true;
  }

  long versionCuDNN() const override {
    return kCudnnVersion;
  }

  long versionRuntimeCuDNN() const override {
    return kCudnnVersion;
  }

  double batchnormMinEpsilonCuDNN() const override {
    return 0;
  }
};

struct MpsHooks final : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override {
    return true;
  }

  bool isOnMacOSorNewer(unsigned, unsigned) const override {
    return true;
  }

  c10::Allocator* getMPSDeviceAllocator() const override {
    return &allocator;
  }
};

// A CPU build of torch makes its empty hooks on import, and has no way to register others later.
// They hold nothing but a table of methods, so ours can be constructed in their place.
template <class Ours, class Interface>
void replace_hooks(const Interface& hooks) {
  static_assert(sizeof(Ours) == sizeof(Interface));
  new (const_cast<Interface*>(&hooks)) Ours();
}

}  // namespace standin

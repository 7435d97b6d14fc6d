// The device that the stand-in poses as, and what it shares with Python.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <string>

namespace standin {

using at::Tensor;
using c10::Device;
using c10::DeviceType;
using c10::DispatchKey;

// Both are set once, by standin_start.
inline DeviceType device_type;
inline DispatchKey dispatch_key;

inline Device the_device() {
  return Device(device_type, 0);
}

inline bool is_mps() {
  return device_type == DeviceType::MPS;
}

inline bool is_on_device(const Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == device_type;
}

// Python reads and writes these in place. `State` in native.py lists them in the same order.
struct State {
  std::atomic<int64_t> waits;
  std::atomic<int64_t> to_host;
  std::atomic<int64_t> to_device;
  std::atomic<int64_t> bytes_to_host;
  std::atomic<int64_t> bytes_to_device;
  std::atomic<int64_t> kernels;
  // The card's size, and the part of it that this process may take.
  std::atomic<int64_t> total_bytes;
  std::atomic<int64_t> allowed_bytes;
  // Quirks.
  std::atomic<int64_t> dirty;
  std::atomic<int64_t> late_copies;
  std::atomic<int64_t> cudnn_attention;
};
inline State state;

// Python's function that is told of each wait ("sync"), kernel's error ("error") and race ("race").
using Listener = void (*)(const char* kind, const char* reason);
inline std::atomic<Listener> listener;

inline void tell_listener(const char* kind, const std::string& reason) {
  if (Listener function = listener) {
    function(kind, reason.c_str());
  }
}

}  // namespace standin

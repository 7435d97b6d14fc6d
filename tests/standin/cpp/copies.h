// Copies between the host and the device, and the host's waits for the device.
#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "host_views.h"

namespace standin {

// Copy on the host, unseen by autograd and by dispatch modes, as a device's own copy is.
inline void copy_unseen(const Tensor& to, const Tensor& from) {
  c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::python_ks);
  to.copy_(from);
}

// The quirk `late_copies`: non-blocking copies to the host that have not arrived yet.
class LateCopies {
 public:
  // The contents are taken now: later kernels on the stream cannot change what is sent.
  void start(const Tensor& to, const Tensor& from) {
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                              c10::python_ks);
    Copy copy{tensor_on(to.storage(), DispatchKey::CPU, to), host_view(from).clone()};
    std::lock_guard lock(mutex_);
    in_flight_.push_back(std::move(copy));
  }

  void finish() {
    for (const auto& [to, contents] : take_all()) {
      copy_unseen(to, contents);
    }
  }

 private:
  struct Copy {
    Tensor to;
    Tensor contents;
  };

  std::vector<Copy> take_all() {
    std::lock_guard lock(mutex_);
    return std::exchange(in_flight_, {});
  }

  std::mutex mutex_;
  std::vector<Copy> in_flight_;
};

// Never destroyed: its tensors may belong to a Python that has already ended.
inline LateCopies& late_copies = *new LateCopies();

// Count a point at which the host would stand still until a real device had done this work.
inline void wait_for_device(const std::string& reason,
                            const Clock& work = streams.now(current_stream)) {
  streams.wait_on_host(work);
  late_copies.finish();
  state.waits++;
  tell_listener("sync", reason);
}

inline void wait_for_all_streams(const std::string& reason) {
  streams.wait_on_host_for_all();
  wait_for_device(reason);
}

inline void count_copy(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (is_on_device(to) && is_on_device(from)) {
    state.kernels++;
    return;
  }
  int64_t bytes = to.numel() * to.element_size();
  if (bytes == 0) {
    return;
  }
  if (is_on_device(to)) {
    state.to_device++;
    state.bytes_to_device += bytes;
  } else {
    state.to_host++;
    state.bytes_to_host += bytes;
  }
  if (!non_blocking) {
    wait_for_device(is_on_device(to) ? "copy to device" : "copy to host");
  }
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) {
    return to;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  count_copy(to, from, non_blocking);
  if (!is_on_device(from)) {
    // A stream works in order, so this copy reads what earlier ones have written to the host.
    late_copies.finish();
  }
  if (state.late_copies && non_blocking && !is_on_device(to)) {
    late_copies.start(to, from);
  } else {
    HostViews views;
    copy_unseen(views.to_host(to, /*is_written=*/true), views.to_host(from));
  }
  if (!non_blocking && is_on_device(to) != is_on_device(from)) {
    streams.wait_on_host(streams.now(current_stream));  // the host has also waited for this copy
  }
  return to;
}

}  // namespace standin

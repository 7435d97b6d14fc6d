// Shows the device's tensors to a CPU kernel, and brings its results back, without a copy.
#pragma once

#include <vector>

#include "memory.h"

namespace standin {

inline void copy_geometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

// A new tensor on `storage`, for the backend `key`, that reads it as `model` reads its own.
inline Tensor tensor_on(c10::Storage storage, DispatchKey key, const Tensor& model) {
  c10::DispatchKeySet keys(key);
  if (model._is_zerotensor()) {
    keys = keys.add(DispatchKey::ZeroTensor);
  }
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  copy_geometry(tensor, model);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// The views of one call. They are remembered in pairs, so that tensors which are the same, or
// share a storage, on one side do so on the other: kernels check for overlap, and return their
// `out` arguments.
class HostViews {
 public:
  Tensor to_host(const Tensor& tensor, bool is_written = false) {
    if (!is_on_device(tensor)) {
      return tensor;
    }
    streams.use(tensor.storage().data(), is_written);
    for (const auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) {
        return host;
      }
    }
    Tensor view = tensor_on(host_storage(tensor.storage()), DispatchKey::CPU, tensor);
    tensors_.push_back({tensor, view});
    return view;
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined() || is_on_device(tensor)) {
      return tensor;
    }
    for (const auto& [device, host] : tensors_) {
      if (host.is_same(tensor)) {
        return device;
      }
    }
    bool is_dense =
        tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested();
    TORCH_CHECK_NOT_IMPLEMENTED(is_dense,
                                "the stand-in lacks sparse, nested and quantized tensors");
    refuse_unsupported_dtype(tensor.scalar_type());
    return tensor_on(device_storage(tensor.storage()), dispatch_key, tensor);
  }

  // A kernel may resize its `out` arguments or give them another storage. Do so on the device too.
  void carry_back_changes() {
    for (const auto& [device, host] : storages_) {
      if (host.nbytes() != device.nbytes()) {
        device.set_data_ptr_noswap(allocator.adopt(host));
        device.set_nbytes(host.nbytes());
      }
    }
    for (const auto& [device, host] : tensors_) {
      c10::Storage storage = device_storage(host.storage());
      if (!storage.is_alias_of(device.storage())) {
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      }
      if (device.sizes() != host.sizes() || device.strides() != host.strides()) {
        copy_geometry(device, host);
      }
    }
  }

 private:
  template <class T>
  struct Pair {
    T device;
    T host;
  };

  c10::Storage host_storage(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (device.is_alias_of(storage)) {
        return host;
      }
    }
    // The view holds the device's storage, whose memory it points into.
    auto let_go = [](void* held) {
      delete static_cast<c10::Storage*>(held);
    };
    c10::DataPtr data(const_cast<void*>(storage.data()), new c10::Storage(storage), let_go,
                      Device(at::kCPU));
    c10::Storage view(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
                      c10::GetCPUAllocator(), /*resizable=*/true);
    storages_.push_back({storage, view});
    return view;
  }

  c10::Storage device_storage(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (host.is_alias_of(storage)) {
        return device;
      }
    }
    c10::Storage adopted(c10::Storage::use_byte_size_t(), storage.nbytes(),
                         allocator.adopt(storage), &allocator, /*resizable=*/true);
    storages_.push_back({adopted, storage});
    return adopted;
  }

  std::vector<Pair<c10::Storage>> storages_;
  std::vector<Pair<Tensor>> tensors_;
};

inline Tensor host_view(const Tensor& tensor) {
  return HostViews().to_host(tensor);
}

inline Tensor device_view(const Tensor& tensor) {
  return HostViews().to_device(tensor);
}

}  // namespace standin

// Runs any operator through the CPU's kernel, with a device's refusals and waits.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "copies.h"
#include "generator.h"

namespace standin {

using Names = std::set<std::string>;
using torch::jit::Stack;

// The host needs their result, or the size of it.
inline const Names kWaitingOperators = {
    "_local_scalar_dense",    "_unique", "_unique2",          "bincount",           "equal",
    "masked_select",          "nonzero", "repeat_interleave", "unique_consecutive", "unique_dim",
    "unique_dim_consecutive",
};
// Their indices may be on the host, and a mask among them is turned into indices first.
inline const Names kIndexingOperators = {"_index_put_impl_", "index"};
// Like pointwise operators they take a host tensor without dimensions, but they lack that tag.
inline const Names kOperatorsWithHostScalars = {
    "_fused_adagrad_",
    "_fused_adam_",
    "_fused_adamw_",
    "_fused_sgd_",
    "_index_put_impl_",
    "complex",
    "eq_",
    "fill_",
    "floor_divide",
    "floor_divide_",
    "ge_",
    "gt_",
    "index_fill_",
    "le_",
    "linspace",
    "lt_",
    "masked_fill_",
    "mse_loss",
    "ne_",
    "rsub",
    "where",
};
// They read no data, so the CPU's kernel serves for the device's tensor itself.
inline const Names kMetadataOperators = {
    "_reshape_alias", "as_strided", "is_set_to",       "resize_",      "set_",
    "unfold",         "view",       "view_as_complex", "view_as_real",
};

// Replace the tensor in `value`, or each tensor of a list there, by `function` of it.
template <class Function>
void map_tensors(c10::IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();  // the caller still holds the list
    for (size_t i = 0; i < list.size(); i++) {
      if (list.get(i).isTensor()) {
        list.set(i, function(list.get(i).toTensor()));
      }
    }
    value = list;
  }
}

// One call of an operator, whose arguments are at the top of the stack.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, Stack& stack)
      : op_(op), stack_(stack), name_(op.schema().name().substr(std::strlen("aten::"))) {}

  void run() {
    const auto& arguments = op_.schema().arguments();
    // Without a source, set_ makes a new storage, which would be the host's.
    bool makes_storage = name_ == "set_" && arguments.size() == 1;
    if (kMetadataOperators.contains(name_) && !makes_storage) {
      op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack_);
      return;
    }
    // The CPU's autocast must not reach the operators that its kernel calls.
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (size_t i = 0; i < arguments.size(); i++) {
      move_to_host(arguments[i], torch::jit::peek(stack_, i, arguments.size()));
    }
    state.kernels++;
    if (has_mask_ || kWaitingOperators.contains(name_)) {
      wait_for_device(name_);
    }
    run_cpu_kernel();
    views_.carry_back_changes();
    size_t results = op_.schema().returns().size();
    for (size_t i = 0; i < results; i++) {
      map_tensors(torch::jit::peek(stack_, i, results),
                  [&](const Tensor& tensor) { return views_.to_device(tensor); });
    }
  }

 private:
  void move_to_host(const c10::Argument& argument, c10::IValue& value) {
    if (argument.name() == "generator") {
      at::Generator generator = value.isNone() ? default_generator() : value.toGenerator();
      TORCH_CHECK(generator.device().type() == device_type, "Expected a '", device_type,
                  "' device type for generator but found '", generator.device().type(), "'");
      value = generator.get<Generator>()->on_host();
    } else if (value.isDevice()) {
      value = Device(at::kCPU);
    } else {
      map_tensors(value, [&](const Tensor& tensor) { return on_host(argument, tensor); });
    }
  }

  Tensor on_host(const c10::Argument& argument, const Tensor& tensor) {
    if (!tensor.defined()) {
      return tensor;
    }
    bool is_index = kIndexingOperators.contains(name_) && argument.name() == "indices";
    if (is_on_device(tensor)) {
      has_mask_ |= is_index && tensor.scalar_type() == at::kBool;
      return views_.to_host(tensor, is_written(argument));
    }
    if (is_index) {
      state.to_device++;
      wait_for_device("host indices");
      return tensor;
    }
    TORCH_CHECK(may_be_on_host(argument, tensor),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                the_device(), " and ", tensor.device(), "! (argument ", argument.name(), " of ",
                name_, ")");
    return tensor;
  }

  static bool is_written(const c10::Argument& argument) {
    return argument.alias_info() && argument.alias_info()->isWrite();
  }

  bool may_be_on_host(const c10::Argument& argument, const Tensor& tensor) const {
    if (argument.name().ends_with("lengths")) {
      return true;
    }
    if (tensor.dim() > 0 || is_written(argument)) {
      return false;
    }
    return op_.hasTag(at::Tag::pointwise) || kOperatorsWithHostScalars.contains(name_) ||
           tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  void run_cpu_kernel() {
    try {
      op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack_);
    } catch (const c10::Error& error) {
      // On CUDA a bad index or probability is an assertion that ends the context, even if the
      // caller catches the error. So a test can ask whether there was one.
      tell_listener("error", name_ + ": " + error.what_without_backtrace());
      throw;
    }
  }

  const c10::OperatorHandle& op_;
  Stack& stack_;
  std::string name_;
  HostViews views_;
  bool has_mask_ = false;
};

inline void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  HostCall(op, *stack).run();
}

}  // namespace standin

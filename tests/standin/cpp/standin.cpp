// Registers the stand-in with torch, and exports the functions that native.py calls.
//
// The other parts are headers of this one unit, because most of the build's time goes to reading
// torch's headers. For the same reason, this asks ATen to leave out its operators.
#define AT_PER_OPERATOR_HEADERS

#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include <map>

#include "attention_choice.h"
#include "hooks.h"
#include "host_kernels.h"

namespace standin {
namespace {

// They have no CPU kernel as such: torch would send the device to cuDNN, or take them apart.
const Names kCompositesRunWhole = {"convolution", "convolution_backward", "native_group_norm"};

// Each operator has a registration of its own, so that a kernel in Python can take it over.
// Never destroyed: torch's dispatcher may go first at exit.
auto& host_registrations = *new std::map<std::string, torch::Library>();

torch::Library new_registration() {
  return torch::Library(torch::Library::IMPL, "aten", dispatch_key, __FILE__, __LINE__);
}

void register_host_kernel(const std::string& name) {
  torch::Library registration = new_registration();
  registration.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  host_registrations.emplace(name, std::move(registration));
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  allocator.recordStream(tensor.storage().data_ptr(), stream);
}

void register_own_kernels() {
  auto* registration = new torch::Library(new_registration());
  registration->impl("empty.memory_format", &empty);
  registration->impl("empty_strided", &empty_strided);
  registration->impl("copy_", &copy);
  registration->impl("record_stream", &record_stream);
}

// Give the device every other operator that the CPU has a kernel for.
void register_host_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(id);
    if (!op || !id.name.starts_with("aten::") || op->hasKernelForDispatchKey(dispatch_key)) {
      continue;
    }
    std::string name = c10::toString(id).substr(std::strlen("aten::"));
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || kCompositesRunWhole.contains(name)) {
      register_host_kernel(name);
    }
  }
}

void pose_as_cuda() {
  device_type = DeviceType::CUDA;
  dispatch_key = DispatchKey::CUDA;
  c10::impl::registerDeviceGuard(device_type, new CudaGuard());
  replace_hooks<CudaHooks>(at::detail::getCUDAHooks());
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
}

void pose_as_mps() {
  device_type = DeviceType::MPS;
  dispatch_key = DispatchKey::MPS;
  c10::impl::registerDeviceGuard(device_type, new MpsGuard());
  replace_hooks<MpsHooks>(at::detail::getMPSHooks());
}

// Boxed, because torch cannot infer a schema for a function that returns a generator.
void push_default_generator(const c10::OperatorHandle&, Stack* stack) {
  stack->emplace_back(default_generator());
}

}  // namespace

// What passes tensors or generators is an operator, in torch.ops.standin.
TORCH_LIBRARY(standin, library) {
  library.def("host_view(Tensor tensor) -> Tensor", &host_view);
  library.def("device_view(Tensor tensor) -> Tensor", &device_view);
  library.def("resize_storage(Tensor tensor, int size) -> ()", &resize_storage);
  library.def("default_generator() -> Generator",
              torch::CppFunction::makeFromBoxedFunction<&push_default_generator>());
}

extern "C" {

State* standin_start(const char* pose) {
  if (std::string(pose) == "cuda") {
    pose_as_cuda();
  } else {
    pose_as_mps();
  }
  c10::SetAllocator(device_type, &allocator);
  register_own_kernels();
  register_host_kernels();
  return &state;
}

void standin_wait() {
  wait_for_all_streams("synchronize");
}

bool standin_take_generator_was_set() {
  return default_generator().get<Generator>()->take_was_set();
}

void standin_listen(Listener function) {
  listener = function;
}

// Return whether the operator had been running on the host.
bool standin_withdraw_host_kernel(const char* name) {
  return host_registrations.erase(name) > 0;
}

void standin_restore_host_kernel(const char* name) {
  register_host_kernel(name);
}

}  // extern "C"
}  // namespace standin

// The device's random numbers: a CPU generator of its own, apart from the host's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "state.h"

namespace standin {

// Flips some bits of each seed, since one seed gives other numbers on a device than on the host.
constexpr uint64_t kSeedMask = 0x5bd1e995;

class Generator final : public c10::GeneratorImpl {
 public:
  Generator() : GeneratorImpl(the_device(), c10::DispatchKeySet(dispatch_key)) {
    set_current_seed(c10::default_rng_seed_val);
  }

  // What a CPU kernel is given in place of this generator.
  const at::Generator& on_host() const {
    return on_host_;
  }

  void set_current_seed(uint64_t seed) override {
    on_host_.set_current_seed(seed ^ kSeedMask);
    was_set_ = true;
  }

  uint64_t current_seed() const override {
    return on_host_.current_seed() ^ kSeedMask;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }

  // A CPU generator has no offset: its position is part of its state.
  void set_offset(uint64_t) override {}

  uint64_t get_offset() const override {
    return 0;
  }

  void set_state(const c10::TensorImpl& new_state) override {
    on_host_.unsafeGetGeneratorImpl()->set_state(new_state);
    was_set_ = true;
  }

  // Another generator with the very same state. MPS has none.
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    TORCH_CHECK_NOT_IMPLEMENTED(!is_mps(), "graphsafe_get_state is not supported");
    auto twin = c10::make_intrusive<Generator>();
    twin->on_host_ = on_host_;
    return twin;
  }

  // Whether its seed or state was set since this was last asked. cuDNN's dropout is then reseeded.
  bool take_was_set() {
    return std::exchange(was_set_, false);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return on_host_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  Generator* clone_impl() const override {
    auto* twin = new Generator();
    twin->on_host_ = on_host_.clone();
    return twin;
  }

  at::Generator on_host_ = at::detail::createCPUGenerator();
  bool was_set_ = true;
};

inline const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

}  // namespace standin

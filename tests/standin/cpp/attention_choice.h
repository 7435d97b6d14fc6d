// Chooses CUDA's attention kernel for a call. The kernels themselves are in attention.py.
#pragma once

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>

#include "state.h"

namespace standin {

// No fused kernel is chosen for heads wider than flash attention takes.
constexpr int64_t kWidestHead = 256;
// Efficient and cuDNN attention load a head in pieces of this many bytes.
constexpr int64_t kHeadAlignment = 16;

inline at::SDPBackend attention_backend(const Tensor& query, const Tensor& key, const Tensor& mask,
                                        bool is_causal) {
  if (query.dim() != 4 || query.stride(-1) != 1 || query.size(-1) > kWidestHead) {
    return at::SDPBackend::math;
  }
  const auto& context = at::globalContext();
  bool is_half = query.scalar_type() == at::kHalf || query.scalar_type() == at::kBFloat16;
  bool is_aligned = query.size(-1) * query.element_size() % kHeadAlignment == 0;

  bool mask_learns = mask.defined() && mask.requires_grad();
  bool cudnn_fits = context.userEnabledCuDNNSDP() && is_half && is_aligned && !mask_learns;
  if (cudnn_fits && state.cudnn_attention) {
    return at::SDPBackend::cudnn_attention;
  }
  bool is_square = query.size(2) == key.size(2);
  if (context.userEnabledFlashSDP() && is_half && !mask.defined() && (is_square || !is_causal)) {
    return at::SDPBackend::flash_attention;
  }
  bool has_grouped_heads = query.size(1) != key.size(1);
  bool is_narrow = is_half || query.scalar_type() == at::kFloat;
  if (context.userEnabledMemEfficientSDP() && is_narrow && is_aligned && !has_grouped_heads) {
    return at::SDPBackend::efficient_attention;
  }
  // Where cuDNN is not preferred, it comes even after the plain formula.
  if (cudnn_fits && !context.userEnabledMathSDP()) {
    return at::SDPBackend::cudnn_attention;
  }
  return at::SDPBackend::math;
}

// The same, with the signature of torch's stub.
inline int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& /*value*/,
                                const std::optional<Tensor>& mask, double /*dropout*/,
                                bool is_causal, std::optional<double> /*scale*/,
                                bool /*enable_gqa*/) {
  return static_cast<int64_t>(attention_backend(query, key, mask.value_or(Tensor()), is_causal));
}

}  // namespace standin

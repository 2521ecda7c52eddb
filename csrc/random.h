// Takes a kernel's random state from one of PyTorch's generators, as ATen's own kernels do.
#pragma once

#include <ATen/Context.h>
#include <ATen/cuda/PhiloxCudaState.h>
#include <dlfcn.h>

#include <array>
#include <mutex>

namespace tileops {

// A seed, an offset and -1. While a CUDA graph is captured: the addresses at which each replay finds
// its seed and its offset, and what this launch adds to that offset.
using RandomState = std::array<int64_t, 3>;

// Advances the generator by one Philox counter, which is four words of every subsequence.
inline RandomState draw_random_state(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  // CPU tensors get here only when the driver is a stand-in.
  if (generator.device().is_cpu()) return {int64_t(generator.current_seed()), 0, -1};

  // CUDAGeneratorImpl::philox_cuda_state. It is looked up, so that a CPU build of PyTorch can build this file.
  using Advance = at::PhiloxCudaState (*)(c10::GeneratorImpl*, uint64_t);
  static auto advance = reinterpret_cast<Advance>(
      dlsym(dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD), "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"));
  TORCH_CHECK(advance, "tileops: this build of PyTorch does not export its CUDA generator");
  auto state = advance(generator.unsafeGetGeneratorImpl(), 4);
  if (!state.captured_) return {int64_t(state.seed_.val), int64_t(state.offset_.val), -1};
  return {int64_t(state.seed_.ptr), int64_t(state.offset_.ptr), int64_t(state.offset_intragraph_)};
}

}  // namespace tileops

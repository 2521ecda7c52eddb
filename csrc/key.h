// A call's key: everything that a planner may read. runtime/geometry.py shows planners the same facts.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <atomic>
#include <bit>
#include <string_view>

namespace tileops {

// The tensors, generators and run-time scalars among the arguments, in order. A plan refers to them by position.
using Slots = c10::SmallVector<const c10::IValue*, 12>;

inline std::atomic<int64_t> mode = 0;  // The process's, as runtime/modes.py numbers it.

class Key {
 public:
  explicit Key(int64_t mode) : words_{mode, settings()} {}

  // False for a value that no planner can serve, such as a complex scalar.
  bool add(const c10::IValue& value, bool run_time) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      words_.push_back(kNone);
    } else if (value.isTensor()) {
      add_tensor(value.toTensor());
      slots.push_back(&value);
    } else if (value.isInt() || value.isDouble() || value.isBool()) {
      words_.push_back(value.isInt() ? kInt : value.isDouble() ? kDouble : kBool);
      if (run_time) slots.push_back(&value);
      else words_.push_back(bits(value));
    } else if (value.isGenerator()) {
      words_.append({kGenerator, int64_t(value.toGenerator().device().type())});
      slots.push_back(&value);
    } else if (value.isString()) {
      auto text = value.toStringView();
      words_.append({kString, int64_t(text.size())});
      words_.append(text.begin(), text.end());
    } else if (value.isList()) {
      auto items = value.toListRef();
      words_.append({kList, int64_t(items.size())});
      return std::all_of(items.begin(), items.end(), [&](auto& item) { return add(item, run_time); });
    } else {
      return false;
    }
    return true;
  }

  int64_t mode() const { return words_[0]; }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

  Slots slots;
  c10::Device device = c10::kCPU;  // Of the first tensor that is not on the CPU.

 private:
  enum Tag : int64_t { kNone, kTensor, kInt, kDouble, kBool, kString, kList, kGenerator };

  // Those of PyTorch's that a plan depends on.
  static int64_t settings() {
    auto& context = at::globalContext();
    return int64_t(c10::get_default_dtype_as_scalartype()) | int64_t(context.allowFP16ReductionCuBLAS()) << 8 |
           int64_t(context.allowBF16ReductionCuBLAS()) << 16;
  }

  static int64_t bits(const c10::IValue& value) {
    return value.isInt() ? value.toInt() : value.isBool() ? value.toBool() : std::bit_cast<int64_t>(value.toDouble());
  }

  void add_tensor(const at::Tensor& tensor) {
    if (device.is_cpu()) device = tensor.device();
    auto misalignment = int64_t(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 32);
    words_.append({kTensor, int64_t(tensor.scalar_type()), int64_t(tensor.device().type()), tensor.get_device(),
                   misalignment, tensor.dim()});
    words_.append(tensor.sizes().begin(), tensor.sizes().end());
    words_.append(tensor.strides().begin(), tensor.strides().end());
  }

  c10::SmallVector<int64_t, 96> words_;
};

}  // namespace tileops

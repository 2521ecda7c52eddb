// The ops that a piece of Python called, noted once and then repeated on other tensors without it.
#pragma once

#include <ATen/record_function.h>

#include "replay.h"

namespace tileops {

// Tensors are known by their place here: first those that are given, then each op's results.
using Registers = std::vector<at::Tensor>;
using Places = std::vector<int64_t>;
constexpr int64_t kNowhere = -1;  // An undefined tensor's place.

inline Registers gather(const Registers& registers, const Places& places) {
  Registers tensors;
  tensors.reserve(places.size() + 1);
  for (auto place : places) tensors.push_back(place == kNowhere ? at::Tensor() : registers[place]);
  return tensors;
}

struct Script {
  struct Operand {
    size_t position;
    Places places;  // One, unless the argument is a list.
  };

  struct Step {
    c10::OperatorHandle op;
    Stack args;  // With None for each tensor, and an empty list for each list of them.
    std::vector<Operand> operands;
  };

  void run(Registers& registers) const {
    Stack stack;
    for (auto& step : steps) {
      stack = step.args;
      for (auto& [position, places] : step.operands) {
        auto& arg = stack[position];
        if (arg.isList()) arg = c10::List<at::Tensor>(gather(registers, places));
        else arg = registers[places[0]];
      }
      step.op.callBoxed(stack);
      for (auto& result : stack) registers.push_back(result.isNone() ? at::Tensor() : std::move(result).toTensor());
    }
  }

  std::vector<Step> steps;
  bool is_complete = true;  // Every tensor came from the registers, and no op returned anything else.
};

// While it lives, it notes the ops that this thread calls, but not those that they call in turn.
class Recorder {
 public:
  Recorder(Script& script, Registers& registers) : script_(script), registers_(registers), outer_(current_) {
    if (!outer_) {
      auto callback = at::RecordFunctionCallback(&enter, &leave).needsInputs(true).needsOutputs(true);
      handle_ = at::addThreadLocalCallback(callback.scopes({at::RecordScope::FUNCTION}));
    }
    current_ = this;
  }

  ~Recorder() {
    current_ = outer_;
    if (!outer_) at::removeCallback(handle_);
  }

  Places places_of(Arguments tensors) {
    Places places;
    for (auto& tensor : tensors) places.push_back(tensor.isTensor() ? place_of(tensor.toTensor()) : kNowhere);
    return places;
  }

 private:
  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    if (current_ && current_->depth_++ == 0) current_->note_call(call);
    return nullptr;
  }

  static void leave(const at::RecordFunction& call, at::ObserverContext*) {
    if (current_ && --current_->depth_ == 0 && current_->is_in_step_) current_->note_results(call.outputs());
  }

  void note_call(const at::RecordFunction& call) {
    auto name = call.operator_name();
    auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
    is_in_step_ = op && (has_tensors(op->schema().arguments()) || has_tensors(op->schema().returns()));
    if (!is_in_step_) return;
    auto args = call.inputs().slice(call.inputs().size() - op->schema().arguments().size());
    auto& step = script_.steps.emplace_back(Script::Step{*op, Stack(args.begin(), args.end())});
    for (size_t i = 0; i < args.size(); ++i) {
      auto items = items_of(args[i]);
      if (std::none_of(items.begin(), items.end(), is_data)) continue;
      script_.is_complete &= args[i].isTensor() || args[i].isTensorList();
      step.operands.push_back({i, places_of(items)});
      step.args[i] = args[i].isList() ? c10::IValue(c10::List<at::Tensor>()) : c10::IValue();
    }
  }

  // A boxed call shows its whole stack, of which the results are the end.
  void note_results(Arguments stack) {
    auto count = script_.steps.back().op.schema().returns().size();
    script_.is_complete &= stack.size() >= count;
    for (auto& result : stack.slice(stack.size() - std::min(count, stack.size()))) {
      script_.is_complete &= result.isTensor() || result.isNone();
      registers_.push_back(result.isTensor() ? result.toTensor() : at::Tensor());
    }
  }

  // An op without any, such as `promote_types`, only informs Python.
  static bool has_tensors(const std::vector<c10::Argument>& formals) {
    auto is_of_tensors = [](auto& formal) { return formal.type()->str().find("Tensor") != std::string::npos; };
    return std::any_of(formals.begin(), formals.end(), is_of_tensors);
  }

  // A Python number that was wrapped as a tensor is a constant.
  static bool is_data(const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() &&
           !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  }

  int64_t place_of(const at::Tensor& tensor) {
    if (!tensor.defined()) return kNowhere;
    auto found = std::find_if(registers_.rbegin(), registers_.rend(), [&](auto& x) { return x.is_same(tensor); });
    script_.is_complete &= found != registers_.rend();
    return registers_.rend() - found - 1;
  }

  static inline thread_local Recorder* current_ = nullptr;
  Script& script_;
  Registers& registers_;
  Recorder* outer_;
  at::RecordFunctionGuard enabled_;
  at::CallbackHandle handle_ = 0;
  int depth_ = 0;
  bool is_in_step_ = false;
};

}  // namespace tileops

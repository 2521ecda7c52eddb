// Finds a call's plan, asking the Python planner for those it lacks, and runs it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "cache.h"
#include "plan.h"

namespace tileops {

using torch::jit::Stack;
using Arguments = c10::ArrayRef<c10::IValue>;

inline Arguments arguments(const c10::OperatorHandle& op, const Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

// A list's items, or any other value as the only one.
inline Arguments items_of(const c10::IValue& value) { return value.isList() ? value.toListRef() : Arguments(value); }

class Replay {
 public:
  // `plan_op` has the arguments of `op`. Bit i of `run_time` keeps the value of argument i out of the key.
  Replay(const c10::OperatorHandle& op, c10::OperatorHandle plan_op, c10::DispatchKey backend, uint64_t run_time)
      : plan_op_(plan_op), planner_(plan_op.getComputedKernelForDispatchKey(backend)), run_time_(run_time) {
    auto& formals = op.schema().arguments();
    for (size_t i = 0; i < formals.size(); ++i) {
      if (formals[i].alias_info() && formals[i].alias_info()->isWrite()) mutated.push_back(i);
    }
  }

  // Fills in `key`. Null if an argument cannot be keyed.
  std::shared_ptr<const Plan> find(Arguments args, c10::DispatchKeySet keys, Key& key) {
    for (size_t i = 0; i < args.size(); ++i) {
      if (!key.add(args[i], run_time_ >> i & 1)) return nullptr;
    }
    if (auto plan = plans_.find(key.bytes())) return plan;
    Stack call(args.begin(), args.end());
    planner_.callBoxed(plan_op_, keys, &call);  // Takes the GIL, so no lock is held here.
    Reader answer(call[0].toIntVector());
    bool is_for_this_key = answer.next() == key.mode();
    auto plan = std::make_shared<const Plan>(std::move(answer));
    if (is_for_this_key) plans_.insert(key.bytes(), plan);
    return plan;
  }

  // Replaces the arguments on the stack with the plan's results. False if the call is eager's after all.
  bool run(const Driver& driver, const Plan& plan, const Key& key, size_t arguments, Stack* stack) const {
    if (!plan.serves(key.slots)) return false;
    try {
      auto results = plan.run(driver, key.device, key.slots);
      plan.counters->launches.fetch_add(plan.launches.size(), std::memory_order_relaxed);
      torch::jit::drop(*stack, arguments);
      for (auto& result : results) stack->emplace_back(std::move(result));
      return true;
    } catch (const c10::OutOfMemoryError&) {
      if (plan.buffers.size() == plan.results) throw;  // Only our scratch is more than eager needs.
    } catch (const Refusal& refusal) {
      plan.was_refused = true;
      // Eager would repeat an update that the earlier launches have made.
      TORCH_CHECK(mutated.empty() || !refusal.is_late, "tileops: ", refusal.what(), " after a part was written");
      TORCH_WARN_ONCE("tileops leaves to eager the calls that the driver refuses to launch: ", refusal.what());
    }
    return false;
  }

  std::vector<size_t> mutated;  // The positions of the arguments that are written to.

 private:
  c10::OperatorHandle plan_op_;
  c10::SafeKernelFunction planner_;
  uint64_t run_time_;
  Cache<std::shared_ptr<const Plan>> plans_;
};

}  // namespace tileops

// Lays plan replay and an autograd gate over ops that are declared in Python. It knows no op.
#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <map>

#include "plan_cache.h"

namespace tileops {
namespace {

using torch::jit::Stack;
using PythonKernel = c10::SafeKernelFunction;

struct Counters {
  std::atomic<int64_t> launches = 0, declines = 0;
};

const Driver* driver = nullptr;
std::atomic<int64_t> mode = 0;
std::map<std::string, Counters> counters;

c10::OperatorHandle find_op(const std::string& name) {
  auto dot = name.find('.');
  auto overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
}

c10::ArrayRef<c10::IValue> arguments(const c10::OperatorHandle& op, const Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

// Runs an op from its cached plan, and asks the Python planner for the plans it lacks.
class Replay final : public c10::OperatorKernel {
 public:
  Replay(c10::OperatorHandle op, c10::OperatorHandle plan_op, std::optional<c10::OperatorHandle> aten,
         c10::DispatchKey backend, uint64_t run_time, Counters& counters)
      : plan_op_(plan_op), planner_(plan_op.getComputedKernelForDispatchKey(backend)),
        fallback_(op.getComputedKernelForDispatchKey(backend)), aten_(aten), run_time_(run_time), counters_(counters) {
    auto& formals = op.schema().arguments();
    for (size_t i = 0; i < formals.size(); ++i) {
      if (formals[i].alias_info() && formals[i].alias_info()->isWrite()) mutated_.push_back(i);
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto args = arguments(op, *stack);
    Key key(mode.load(std::memory_order_relaxed));
    for (size_t i = 0; i < args.size(); ++i) {
      if (!key.add(args[i], run_time_ >> i & 1)) return fallback_.callBoxed(op, keys, stack);
    }
    auto plan = plans_.find(key.bytes());
    if (!plan) {
      Stack call(args.begin(), args.end());
      planner_.callBoxed(plan_op_, keys, &call);  // Takes the GIL, so no lock is held here.
      plan = std::make_shared<const Plan>(Reader(call[0].toIntVector()));
      plans_.insert(key.bytes(), plan);
    }

    for (auto i : mutated_) prepare_write(args[i].toTensor(), key.slots);
    if (plan->verdict == Plan::kDeclined && aten_) {
      counters_.declines.fetch_add(1, std::memory_order_relaxed);
      // Autocast has been applied. A second pass could give another dtype than a served call has.
      c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      return aten_->callBoxed(stack);
    }
    if (plan->verdict != Plan::kServed) return fallback_.callBoxed(op, keys, stack);

    auto results = plan->run(*driver, key.device, key.slots);
    counters_.launches.fetch_add(plan->launches.size(), std::memory_order_relaxed);
    torch::jit::drop(*stack, args.size());
    for (auto& result : results) stack->emplace_back(std::move(result));
  }

 private:
  // What a key cannot hold about an argument that is written to.
  static void prepare_write(const at::Tensor& target, const Slots& slots) {
    at::assert_no_internal_overlap(target);
    for (auto* slot : slots) {
      if (slot->isTensor()) at::assert_no_partial_overlap(target, slot->toTensor());
    }
    target.unsafeGetTensorImpl()->bump_version();
    target.mutable_data_ptr();  // Gives a copy-on-write tensor memory of its own.
  }

  c10::OperatorHandle plan_op_;
  PythonKernel planner_, fallback_;
  std::optional<c10::OperatorHandle> aten_;  // Takes the same arguments, so a decline needs no Python.
  uint64_t run_time_;                        // Bit i: the value of argument i is not part of the key.
  std::vector<size_t> mutated_;
  Counters& counters_;
  PlanCache plans_;
};

// Skips the Python autograd kernel for calls that have no use for it.
class Gate final : public c10::OperatorKernel {
 public:
  explicit Gate(PythonKernel autograd) : autograd_(std::move(autograd)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto args = arguments(op, *stack);
    if (std::any_of(args.begin(), args.end(), needs_python)) return autograd_.callBoxed(op, keys, stack);
    at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }

 private:
  static bool needs_python(const c10::IValue& value) {
    if (value.isList()) return std::any_of(value.toListRef().begin(), value.toListRef().end(), needs_python);
    if (!value.isTensor() || !value.toTensor().defined()) return false;
    auto& tensor = value.toTensor();
    return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined() ||
           tensor.key_set().has(c10::DispatchKey::Python);
  }

  PythonKernel autograd_;
};

// Registers at the backend's own keys, which outrank the alias keys that hold the Python kernels.
// No other thread may be dispatching the op.
void bind(std::string name, std::optional<std::string> aten, std::string backend, int64_t run_time) {
  static auto& library = *new torch::Library(torch::Library::FRAGMENT, "tileops", std::nullopt, __FILE__, __LINE__);
  auto op = find_op("tileops::" + name);
  auto key = c10::parseDispatchKey(backend), autograd_key = c10::parseDispatchKey("Autograd" + backend);
  auto replay = std::make_unique<Replay>(op, find_op("_tileops_plan::" + name),
                                         aten ? std::optional(find_op("aten::" + *aten)) : std::nullopt, key, run_time,
                                         counters[name]);
  auto gate = std::make_unique<Gate>(op.getComputedKernelForDispatchKey(autograd_key));
  library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(replay))));
  library.impl(name.c_str(), torch::dispatch(autograd_key, torch::CppFunction::makeFromBoxedFunctor(std::move(gate))));
}

// Runs a plan that belongs to no op, once.
std::vector<at::Tensor> run(std::vector<at::Tensor> tensors, std::vector<int64_t> words) {
  std::vector<c10::IValue> args(tensors.begin(), tensors.end());
  Key key(0);
  for (auto& arg : args) key.add(arg, false);
  auto results = Plan(Reader(std::move(words))).run(*driver, key.device, key.slots);
  return {results.begin(), results.end()};
}

int64_t load(int64_t image, std::string name, int64_t device, int64_t shared_bytes, bool wide_clusters) {
  auto* kernel = driver->load(reinterpret_cast<void*>(image), name.c_str(), device, shared_bytes, wide_clusters);
  return reinterpret_cast<int64_t>(kernel);
}

std::vector<int64_t> counts(std::string name) {
  auto& found = counters.at(name);
  return {found.launches.load(), found.declines.load()};
}

}  // namespace

TORCH_LIBRARY(_tileops, m) {
  m.def("open_driver", [](std::string path) { driver = new Driver(path); });
  m.def("set_mode", [](int64_t value) { mode = value; });
  m.def("dtype_code(ScalarType dtype) -> int", [](at::ScalarType dtype) { return int64_t(dtype); });
  m.def("bind", &bind);
  m.def("load", &load);
  m.def("run", &run);
  m.def("counts", &counts);
}

}  // namespace tileops

// Lays plan replay and an autograd gate over ops that are declared in Python. It knows no op.
#define AT_PER_OPERATOR_HEADERS  // Or some of PyTorch's headers declare every op, which is slow to compile.

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <map>

#include "gradients.h"

namespace tileops {
namespace {

using PythonKernel = c10::SafeKernelFunction;

const Driver* driver = nullptr;

// Ops may be defined in any thread, at any time. An entry never moves.
template <class State>
State& state_of(const std::string& name) {
  static auto& states = *new std::map<std::string, State>;
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  return states[name];
}

c10::OperatorHandle find_op(const std::string& name) {
  auto dot = name.find('.');
  auto overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
}

// The kernel of one of our own ops.
class Serve final : public c10::OperatorKernel {
 public:
  Serve(std::unique_ptr<Replay> replay, PythonKernel fallback, std::optional<c10::OperatorHandle> aten)
      : replay_(std::move(replay)), fallback_(std::move(fallback)), aten_(aten) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto args = arguments(op, *stack);
    Key key(mode.load(std::memory_order_relaxed));
    auto plan = replay_->find(args, keys, key);
    if (!plan) return fallback_.callBoxed(op, keys, stack);

    for (auto i : replay_->mutated) prepare_write(args[i].toTensor(), key.slots);
    if (replay_->run(*driver, *plan, key, args.size(), stack)) return;
    if (plan->is_forced || !aten_) return fallback_.callBoxed(op, keys, stack);
    plan->counters->declines.fetch_add(1, std::memory_order_relaxed);
    // Autocast has been applied. A second pass could give another dtype than a served call has.
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    aten_->callBoxed(stack);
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

  std::unique_ptr<Replay> replay_;
  PythonKernel fallback_;
  std::optional<c10::OperatorHandle> aten_;  // Takes the same arguments, so a decline needs no Python.
};

// Newer releases of PyTorch have no named tensors.
bool has_names(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  else return false;
}

// Stands in front of ATen's own kernel, which gets every call that is not served.
class Override final : public c10::OperatorKernel {
 public:
  Override(std::unique_ptr<Replay> replay, c10::SafeKernelFunction original, const std::atomic<bool>& is_on,
           Counters& counters, bool bumps_versions)
      : replay_(std::move(replay)),
        original_(std::move(original)),
        is_on_(is_on),
        counters_(counters),
        bumps_versions_(bumps_versions) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!is_on_.load(std::memory_order_relaxed)) return original_.callBoxed(op, keys, stack);
    auto args = arguments(op, *stack);
    Key key(mode.load(std::memory_order_relaxed));
    auto plan = is_ordinary(args) ? replay_->find(args, keys, key) : nullptr;
    if (plan && plan->is_served) {
      Buffers written;
      for (auto i : replay_->mutated) {
        for (auto& item : items_of(args[i])) written.emplace_back(item.toTensor()).mutable_data_ptr();
      }
      auto base = stack->size() - args.size();
      if (replay_->run(*driver, *plan, key, args.size(), stack)) return finish(op, written, base, *stack);
    }
    counters_.declines.fetch_add(1, std::memory_order_relaxed);
    original_.callBoxed(op, keys, stack);
  }

 private:
  // False for what ATen's kernels sort out by themselves, and a key does not show.
  bool is_ordinary(Arguments args) const {
    for (auto& arg : args) {
      for (auto& item : items_of(arg)) {
        if (!item.isTensor() || !item.toTensor().defined()) continue;
        auto& tensor = item.toTensor();
        if (tensor.is_neg() || tensor.is_conj() || tensor._is_zerotensor() || !tensor.has_storage()) return false;
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number() || has_names(tensor)) return false;
        for (auto i : replay_->mutated) {
          if (!args[i].isTensor()) continue;  // ATen checks no overlap for a list that it writes to.
          bool overlaps = &arg == &args[i] ? at::has_internal_overlap(tensor) == at::MemOverlap::Yes
                                           : tensor.is_alias_of(args[i].toTensor());
          if (overlaps) return false;
        }
      }
    }
    return true;
  }

  // Turns the plan's results, which are on the stack from `base` on, into what ATen returns.
  void finish(const c10::OperatorHandle& op, Buffers& written, size_t base, Stack& stack) const {
    if (bumps_versions_) {
      for (auto& tensor : written) tensor.unsafeGetTensorImpl()->bump_version();
    }
    auto& returns = op.schema().returns();
    if (returns.empty()) return;
    for (auto& tensor : written) stack.emplace_back(std::move(tensor));
    if (returns[0].type()->kind() != c10::TypeKind::ListType) return;
    c10::List<at::Tensor> results;
    for (auto i = base; i < stack.size(); ++i) results.push_back(std::move(stack[i]).toTensor());
    stack.resize(base);
    stack.emplace_back(std::move(results));
  }

  std::unique_ptr<Replay> replay_;
  c10::SafeKernelFunction original_;
  const std::atomic<bool>& is_on_;
  Counters& counters_;
  bool bumps_versions_;
};

// Skips the Python autograd kernel for calls that have no use for it, or whose scripts are known.
class Gate final : public c10::OperatorKernel {
 public:
  Gate(PythonKernel autograd, std::unique_ptr<Gradients> gradients)
      : autograd_(std::move(autograd)), gradients_(std::move(gradients)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto args = arguments(op, *stack);
    if (std::any_of(args.begin(), args.end(), needs_python)) {
      if (!gradients_ || !gradients_->run(args, stack)) autograd_.callBoxed(op, keys, stack);
      return;
    }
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
  std::unique_ptr<Gradients> gradients_;  // Null unless the op's gradient is pure.
};

// Lasts as long as the process. No other thread may be dispatching the op.
template <class Kernel>
void install(const std::string& space, const std::string& name, c10::DispatchKey key, std::unique_ptr<Kernel> kernel) {
  auto& library = *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

// Registers at the backend's own keys, which outrank the alias keys that hold the Python kernels.
void bind(std::string name, std::optional<std::string> aten, std::string backend, int64_t run_time) {
  auto op = find_op("tileops::" + name);
  auto key = c10::parseDispatchKey(backend);
  auto replay = std::make_unique<Replay>(op, find_op("_tileops_plan::" + name), key, run_time);
  auto serve = std::make_unique<Serve>(std::move(replay), op.getComputedKernelForDispatchKey(key),
                                       aten ? std::optional(find_op("aten::" + *aten)) : std::nullopt);
  install("tileops", name, key, std::move(serve));
}

// The same, at the backend's autograd key.
void bind_gate(std::string name, std::string backend, bool is_pure) {
  auto op = find_op("tileops::" + name);
  auto key = c10::parseDispatchKey(backend), autograd_key = c10::parseDispatchKey("Autograd" + backend);
  auto python = [&](const std::string& name) { return PythonOp(find_op("_tileops_plan::" + name), key); };
  auto gradients = is_pure ? std::make_unique<Gradients>(python("forward_" + name), python("backward")) : nullptr;
  auto gate = std::make_unique<Gate>(op.getComputedKernelForDispatchKey(autograd_key), std::move(gradients));
  install("tileops", name, autograd_key, std::move(gate));
}

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Its calls are counted under `counter`. It starts switched off.
void override_aten(std::string name, std::string counter, std::string backend, int64_t run_time, bool bumps_versions) {
  auto op = find_op("aten::" + name);
  auto key = c10::parseDispatchKey(backend);
  auto replay = std::make_unique<Replay>(op, find_op("_tileops_plan::aten_" + name), key, run_time);
  auto kernel =
      std::make_unique<Override>(std::move(replay), op.getComputedKernelForDispatchKey(key),
                                 state_of<std::atomic<bool>>(name), state_of<Counters>(counter), bumps_versions);
  IgnoreWarnings ignore;  // PyTorch warns of a replaced kernel, which is what was asked for.
  c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  install("aten", name, key, std::move(kernel));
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

bool fits(int64_t kernel, int64_t device, int64_t block, int64_t cluster, int64_t shared_bytes) {
  return driver->fits(reinterpret_cast<void*>(kernel), device, block, cluster, shared_bytes);
}

std::vector<int64_t> counts(std::string name) {
  auto& found = state_of<Counters>(name);
  return {found.launches.load(), found.declines.load()};
}

}  // namespace

TORCH_LIBRARY(_tileops, m) {
  m.def("open_driver", [](std::string path) { driver = new Driver(path); });
  m.def("set_mode", [](int64_t value) { mode = value; });
  m.def("dtype_code(ScalarType dtype) -> int", [](at::ScalarType dtype) { return int64_t(dtype); });
  m.def("bind", &bind);
  m.def("bind_gate", &bind_gate);
  m.def("override_aten", &override_aten);
  m.def("switch_override", [](std::string name, bool is_on) { state_of<std::atomic<bool>>(name) = is_on; });
  m.def("load", &load);
  m.def("fits", &fits);
  m.def("run", &run);
  m.def("counters", [](std::string name) { return reinterpret_cast<int64_t>(&state_of<Counters>(name)); });
  m.def("counts", &counts);
  m.def("released", &Released::take);
}

}  // namespace tileops

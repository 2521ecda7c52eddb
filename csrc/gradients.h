// Calls with gradients, without Python. An op's forward and backward run there once for each key, as
// runtime/autograd.py has them, and are then repeated as scripts under an autograd node of our own.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/custom_function.h>

#include "script.h"

namespace tileops {

struct PythonOp {
  PythonOp(c10::OperatorHandle op, c10::DispatchKey backend)
      : op(op), backend(backend), kernel(op.getComputedKernelForDispatchKey(backend)) {}

  // Whatever the arguments are, and past any mode.
  Stack operator()(Stack stack) const {
    kernel.callBoxed(op, c10::DispatchKeySet(backend), &stack);
    return stack;
  }

  c10::OperatorHandle op;
  c10::DispatchKey backend;
  c10::SafeKernelFunction kernel;
};

// The numbers of the contexts that Python keeps for recipes which are gone.
class Released {
 public:
  static void add(int64_t context) {
    std::lock_guard lock(mutex_);
    contexts_.push_back(context);
  }

  static std::vector<int64_t> take() {
    std::lock_guard lock(mutex_);
    return std::exchange(contexts_, {});
  }

 private:
  static inline auto& mutex_ = *new std::mutex;  // A graph may outlive the static objects.
  static inline auto& contexts_ = *new std::vector<int64_t>;
};

// What a script depends on beyond a plan: which tensors are the same, and which need gradients.
inline void add_identities(Key& key, const Registers& tensors) {
  for (auto& tensor : tensors) {
    auto first = std::find_if(tensors.begin(), tensors.end(), [&](auto& x) { return x.is_same(tensor); });
    key.add(2 * (first - tensors.begin()) + (tensor.defined() && tensor.requires_grad()), false);
  }
}

// False for what a key does not show, and under a dispatch mode.
inline bool is_plain(const at::Tensor& tensor) {
  if (!tensor.defined()) return true;
  return !at::isTensorSubclassLike(tensor) && tensor.has_storage() && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor.is_conj() && !tensor._is_zerotensor() && !tensor._fw_grad(0).defined();
}

// How the calls with one key go.
class Recipe {
 public:
  // Runs the forward in Python. `registers` are the tensors among the arguments.
  Recipe(const PythonOp& python, const PythonOp& backward, Arguments args, Registers& registers) : python_(backward) {
    for (size_t i = 0; i < args.size(); ++i) {
      if (args[i].isTensor() && args[i].toTensor().defined()) positions_.push_back(i);
    }
    Recorder recorder(forward, registers);
    auto answer = python(args.vec());
    context_ = answer[0].toInt();
    results = recorder.places_of(answer[1].toListRef());
    saved = recorder.places_of(answer[2].toListRef());
    constants = recorder.places_of(answer[3].toListRef());
    materializes = answer[4].toBool();
    forward.is_complete &= !results.empty() && std::count(results.begin(), results.end(), kNowhere) == 0;
  }

  ~Recipe() { Released::add(context_); }

  // The gradient of each tensor among the arguments. `registers` are the saved tensors, then the gradients.
  Registers backward(Registers registers) const {
    Stack given(registers.begin(), registers.end());
    Key key(mode.load(std::memory_order_relaxed));
    // Python may switch autocast off around its ops, which a script would not repeat.
    bool is_usual = !c10::GradMode::is_enabled() && !at::autocast::is_autocast_enabled(at::kCUDA) &&
                    std::all_of(registers.begin(), registers.end(), is_plain);
    for (auto& tensor : given) is_usual = is_usual && key.add(tensor, false);
    add_identities(key, registers);
    auto known = is_usual ? backwards_.find(key.bytes()) : nullptr;
    if (known && known->script.is_complete) {
      known->script.run(registers);
      return gather(registers, known->gradients);
    }

    auto made = std::make_shared<Recorded>();
    c10::List<std::optional<at::Tensor>> operands;
    for (auto& tensor : registers) operands.push_back(tensor.defined() ? std::optional(tensor) : std::nullopt);
    std::optional<Recorder> recorder;
    if (is_usual && !known) recorder.emplace(made->script, registers);
    auto answer = python_({context_, int64_t(saved.size()), operands});
    Stack own;
    Registers gradients;
    for (auto position : positions_) {
      auto& gradient = own.emplace_back(answer[0].toListRef()[position]);
      gradients.push_back(gradient.isTensor() ? gradient.toTensor() : at::Tensor());
    }
    if (recorder) {
      made->gradients = recorder->places_of(own);
      backwards_.insert(key.bytes(), made);
    }
    return gradients;
  }

  Script forward;
  Places results, saved, constants;  // The last are the results that have no gradient.
  bool materializes;

 private:
  struct Recorded {
    Script script;
    Places gradients;
  };

  const PythonOp& python_;
  int64_t context_;
  std::vector<size_t> positions_;
  mutable Cache<std::shared_ptr<const Recorded>> backwards_;
};

// A recipe is held as the memory of a tensor, the one kind of object that compiled autograd lets a node keep.
inline const Recipe& recipe_in(const at::Tensor& holder) {
  return *static_cast<const Recipe*>(holder.const_data_ptr());
}

struct Call {
  const at::Tensor& holder;
  const Registers& registers;
};

struct Backward : torch::autograd::Function<Backward> {
  // The ops have run.
  static Registers forward(torch::autograd::AutogradContext* ctx, at::TensorList, const Call& call) {
    auto& recipe = recipe_in(call.holder);
    ctx->saved_data["recipe"] = call.holder;
    ctx->save_for_backward(gather(call.registers, recipe.saved));
    ctx->mark_non_differentiable(gather(call.registers, recipe.constants));
    ctx->set_materialize_grads(recipe.materializes);
    return gather(call.registers, recipe.results);
  }

  static Registers backward(torch::autograd::AutogradContext* ctx, Registers grads) {
    auto& recipe = recipe_in(ctx->saved_data["recipe"].toTensor());
    auto registers = recipe.saved.empty() ? Registers() : ctx->get_saved_variables();
    registers.insert(registers.end(), std::make_move_iterator(grads.begin()), std::make_move_iterator(grads.end()));
    auto gradients = recipe.backward(std::move(registers));
    gradients.emplace_back();  // That of the call.
    return gradients;
  }
};

// One op's recipes.
class Gradients {
 public:
  Gradients(PythonOp forward, PythonOp backward) : forward_(std::move(forward)), backward_(std::move(backward)) {}

  // Replaces the arguments on the stack with the results. False if the call is Python's after all.
  bool run(Arguments args, Stack* stack) {
    Key key(mode.load(std::memory_order_relaxed));
    Registers registers;
    registers.reserve(2 * args.size());
    for (auto& arg : args) {
      bool is_tensor = arg.isTensor() && arg.toTensor().defined();
      if ((is_tensor && !is_plain(arg.toTensor())) || !key.add(arg, false)) return false;
      if (is_tensor) registers.push_back(arg.toTensor());
    }
    auto inputs = registers.size();
    if (key.slots.size() != inputs) return false;  // There is a list of tensors, or a generator.
    add_identities(key, registers);

    auto holder = recipes_.find(key.bytes());
    {
      c10::AutoGradMode no_gradients(false);
      if (!holder.defined()) {
        auto release = [](void* recipe) { delete static_cast<Recipe*>(recipe); };
        holder = at::from_blob(new Recipe(forward_, backward_, args, registers), {1}, release, at::kByte);
        recipes_.insert(key.bytes(), holder);
      } else if (recipe_in(holder).forward.is_complete) {
        recipe_in(holder).forward.run(registers);
      }
    }
    if (!recipe_in(holder).forward.is_complete) return false;
    auto results = Backward::apply(at::TensorList(registers.data(), inputs), Call{holder, registers});
    torch::jit::drop(*stack, args.size());
    for (auto& result : results) stack->emplace_back(std::move(result));
    return true;
  }

 private:
  PythonOp forward_, backward_;
  Cache<at::Tensor> recipes_;
};

}  // namespace tileops

// A plan, read from the words that runtime/wire.py writes, and its replay.
#pragma once

#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <cmath>

#include "driver.h"
#include "key.h"
#include "random.h"

namespace tileops {

using Buffers = c10::SmallVector<at::Tensor, 4>;

struct Counters {
  std::atomic<int64_t> launches = 0, declines = 0;
};

class Reader {
 public:
  explicit Reader(std::vector<int64_t> words) : words_(std::move(words)) {}
  int64_t next() { return words_.at(position_++); }

  template <class Vector>
  Vector list() {
    Vector values(next());
    for (auto& value : values) value = next();
    return values;
  }

  template <class Record>
  std::vector<Record> records() {
    std::vector<Record> values;
    for (auto count = next(); count > 0; --count) values.emplace_back(*this);
    return values;
  }

 private:
  std::vector<int64_t> words_;
  size_t position_ = 0;
};

// Members below are read in the order in which they are declared.
struct Buffer {
  int64_t dtype;  // Negative for a result that is None.
  at::DimVector sizes, strides;
  explicit Buffer(Reader& in) : dtype(in.next()), sizes(in.list<at::DimVector>()), strides(in.list<at::DimVector>()) {}
};

// A kernel parameter whose value changes from call to call.
struct Reference {
  enum Source : int64_t { kArgumentAddress, kBufferAddress, kAsInt64, kAsFloat64, kRandomState };
  int64_t param, source, index, offset;
  explicit Reference(Reader& in) : param(in.next()), source(in.next()), index(in.next()), offset(in.next()) {}

  int64_t resolve(const Slots& slots, const Buffers& buffers) const {
    if (source == kBufferAddress) return reinterpret_cast<int64_t>(buffers[index].const_data_ptr()) + offset;
    auto& value = *slots[index];
    if (source == kArgumentAddress) return reinterpret_cast<int64_t>(value.toTensor().const_data_ptr()) + offset;
    auto scalar = value.isTensor() ? value.toTensor().item() : value.toScalar();  // A 0-d CPU tensor is a scalar.
    return source == kAsInt64 ? scalar.toLong() : std::bit_cast<int64_t>(scalar.toDouble());
  }

  at::Generator generator(const Slots& slots, c10::Device device) const {
    return index < 0 ? at::globalContext().defaultGenerator(device) : slots[index]->toGenerator();
  }
};

struct TiledView {
  Reference base;
  int64_t type, swizzle;
  std::vector<uint64_t> sizes, strides;
  std::vector<uint32_t> box;
  explicit TiledView(Reader& in)
      : base(in),
        type(in.next()),
        swizzle(in.next()),
        sizes(in.list<decltype(sizes)>()),
        strides(in.list<decltype(strides)>()),
        box(in.list<decltype(box)>()) {}
};

struct Launch {
  int64_t kernel;
  unsigned grid, block, cluster, shared_bytes;
  bool overlaps;  // The kernel itself waits for the one ahead of it, so it may start early.
  std::vector<int64_t> constants;
  std::vector<Reference> references;
  std::vector<TiledView> views;
  explicit Launch(Reader& in)
      : kernel(in.next()),
        grid(in.next()),
        block(in.next()),
        cluster(in.next()),
        shared_bytes(in.next()),
        overlaps(in.next()),
        constants(in.list<decltype(constants)>()),
        references(in.records<Reference>()),
        views(in.records<TiledView>()) {}

  void run(const Driver& driver, c10::Device device, void* stream, const Slots& slots, const Buffers& buffers) const {
    // A narrower parameter is the low bytes of its word.
    c10::SmallVector<int64_t, 64> words(constants.begin(), constants.end());
    c10::SmallVector<void*, 64> params;
    for (auto& word : words) params.push_back(&word);
    std::optional<RandomState> random;
    for (auto& reference : references) {
      bool is_random = reference.source == Reference::kRandomState;
      if (is_random && !random) random = draw_random_state(reference.generator(slots, device));
      words[reference.param] = is_random ? random->at(reference.offset) : reference.resolve(slots, buffers);
    }

    std::vector<TensorMap> maps(views.size());
    for (size_t i = 0; i < views.size(); ++i) {
      auto& view = views[i];
      auto* base = reinterpret_cast<void*>(view.base.resolve(slots, buffers));
      driver.encode(&maps[i], view.type, view.sizes.size(), base, view.sizes.data(), view.strides.data(),
                    view.box.data(), view.swizzle);
      params[view.base.param] = &maps[i];
    }

    LaunchAttribute attributes[2];
    unsigned count = 0;
    if (cluster > 1) attributes[count++] = {LaunchAttribute::kClusterDimension, {cluster, 1, 1}};
    if (overlaps) attributes[count++] = {LaunchAttribute::kProgrammaticStreamSerialization, {1}};
    driver.launch({{grid, 1, 1}, {block, 1, 1}, shared_bytes, stream, attributes, count},
                  reinterpret_cast<void*>(kernel), params.data());
  }
};

// The finite values of a run-time number for which a plan holds.
struct Bound {
  int64_t slot;
  double low, high;
  explicit Bound(Reader& in)
      : slot(in.next()), low(std::bit_cast<double>(in.next())), high(std::bit_cast<double>(in.next())) {}

  bool holds(const Slots& slots) const {
    double value = slots[slot]->toScalar().toDouble();
    return !(value < low || value > high) || std::isinf(value);
  }
};

struct Plan {
  bool is_served, is_forced;
  Counters* counters;
  size_t results;  // Buffers past the results are scratch.
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
  std::vector<Bound> bounds;
  mutable std::atomic<bool> was_refused = false;  // By the driver.
  explicit Plan(Reader in)
      : is_served(in.next()),
        is_forced(in.next()),
        counters(reinterpret_cast<Counters*>(in.next())),
        results(in.next()),
        buffers(in.records<Buffer>()),
        launches(in.records<Launch>()),
        bounds(in.records<Bound>()) {}

  bool serves(const Slots& slots) const {
    return is_served && !was_refused.load(std::memory_order_relaxed) &&
           std::all_of(bounds.begin(), bounds.end(), [&](auto& bound) { return bound.holds(slots); });
  }

  // Allocates, launches on the device's current stream, and returns the results.
  Buffers run(const Driver& driver, c10::Device device, const Slots& slots) const {
    c10::DeviceGuard guard(device);
    Buffers tensors;
    for (auto& buffer : buffers) {
      if (buffer.dtype < 0) tensors.emplace_back();
      else
        tensors.push_back(at::empty_strided(buffer.sizes, buffer.strides,
                                            at::TensorOptions(device).dtype(at::ScalarType(buffer.dtype))));
    }
    // CPU tensors get here only when the driver is a stand-in.
    void* stream =
        device.is_cpu() ? nullptr : c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
    driver.ensure_context(device.index());
    for (auto& launch : launches) {
      try {
        launch.run(driver, device, stream, slots, tensors);
      } catch (Refusal& refusal) {
        refusal.is_late = &launch != launches.data();
        throw;
      }
    }
    tensors.resize(results);
    return tensors;
  }
};

}  // namespace tileops

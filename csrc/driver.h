// The part of the CUDA driver API that the launcher uses, declared here so that it builds
// without CUDA's headers.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tileops {

struct LaunchAttribute {
  enum Id : int { kClusterDimension = 4, kProgrammaticStreamSerialization = 6 };
  Id id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct alignas(64) TensorMap {
  char opaque[128];
};

// The driver has turned a launch down, and the context is still usable.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
  bool is_late = false;  // Earlier launches of the call have been made.
};

class Driver {
 public:
  explicit Driver(const std::string& path) : library_(dlopen(path.c_str(), RTLD_NOW)) {
    TORCH_CHECK(library_, "tileops: ", dlerror());
    resolve(error_name_, "cuGetErrorName");
    resolve(get_context_, "cuCtxGetCurrent");
    resolve(set_context_, "cuCtxSetCurrent");
    resolve(get_device_, "cuDeviceGet");
    resolve(retain_primary_, "cuDevicePrimaryCtxRetain");
    resolve(load_library_, "cuLibraryLoadData");
    resolve(get_kernel_, "cuLibraryGetKernel");
    resolve(set_attribute_, "cuKernelSetAttribute");
    resolve(count_clusters_, "cuOccupancyMaxActiveClusters");
    resolve(launch_, "cuLaunchKernelEx");
    resolve(encode_tiled_, "cuTensorMapEncodeTiled");
  }

  // A DeviceGuard makes no context current in a new thread that is already on that device index.
  void ensure_context(int index) const {
    void* context;
    check(get_context_(&context), "finding the context");
    if (!context) enter(index);
  }

  // The library is never unloaded: plans and CUDA graphs hold the kernel's handle.
  void* load(const void* image, const char* name, int index, int shared_bytes, bool wide_clusters) const {
    constexpr int kMaxDynamicSharedBytes = 8, kNonPortableClusterSize = 14;
    void *library, *kernel;
    Visit visit(*this, index);
    check(load_library_(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0), "loading a cubin");
    check(get_kernel_(&kernel, library, name), "finding a kernel");
    check(set_attribute_(kMaxDynamicSharedBytes, shared_bytes, kernel, device(index)), "reserving shared memory");
    if (wide_clusters) set_attribute_(kNonPortableClusterSize, 1, kernel, device(index));  // `fits` has the last word.
    return kernel;
  }

  // Whether the device can hold one such cluster. Small cards and partitions allow less than their architecture.
  bool fits(void* kernel, int index, unsigned block, unsigned cluster, unsigned shared_bytes) const {
    Visit visit(*this, index);
    LaunchAttribute size{LaunchAttribute::kClusterDimension, {cluster, 1, 1}};
    LaunchConfig config{{cluster, 1, 1}, {block, 1, 1}, shared_bytes, nullptr, &size, 1};
    int count = 0;
    return count_clusters_(&count, kernel, &config) == 0 && count > 0;
  }

  void launch(const LaunchConfig& config, void* kernel, void** params) const {
    constexpr int kInvalidValue = 1, kOutOfMemory = 2, kOutOfResources = 701, kNotSupported = 801, kBadCluster = 912;
    int status = launch_(&config, kernel, params, nullptr);
    for (int refusal : {kInvalidValue, kOutOfMemory, kOutOfResources, kNotSupported, kBadCluster}) {
      if (status == refusal) throw Refusal(name_of(status));
    }
    check(status, "launching a kernel");
  }

  void encode(TensorMap* map, int type, unsigned rank, void* base, const uint64_t* sizes, const uint64_t* strides,
              const uint32_t* box, int swizzle) const {
    constexpr uint32_t kDense[] = {1, 1, 1, 1, 1};
    constexpr int kNoInterleave = 0, kPromoteTo128Bytes = 2, kFillWithZeros = 0;
    check(encode_tiled_(map, type, rank, base, sizes, strides, box, kDense, kNoInterleave, swizzle, kPromoteTo128Bytes,
                        kFillWithZeros),
          "encoding a tensor map");
  }

 private:
  // Makes a device's context current for a while. The thread's current device follows its context.
  class Visit {
   public:
    Visit(const Driver& driver, int index) : driver_(driver) {
      driver.check(driver.get_context_(&before_), "finding the context");
      driver.enter(index);
    }
    ~Visit() { driver_.set_context_(before_); }

   private:
    const Driver& driver_;
    void* before_;
  };

  void enter(int index) const {
    void* context;
    check(retain_primary_(&context, device(index)), "retaining the context");
    check(set_context_(context), "setting the context");
  }

  template <class Function>
  void resolve(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library_, name));
    TORCH_CHECK(function, "tileops: the NVIDIA driver is too old, it has no ", name);
  }

  const char* name_of(int status) const {
    const char* name = nullptr;
    error_name_(status, &name);
    return name ? name : "an unknown CUDA error";
  }

  void check(int status, const char* step) const {
    TORCH_CHECK(status == 0, "tileops: ", name_of(status), " while ", step);
  }

  int device(int index) const {
    int handle;
    check(get_device_(&handle, index), "finding the device");
    return handle;
  }

  void* library_;
  int (*error_name_)(int, const char**);
  int (*get_context_)(void**);
  int (*set_context_)(void*);
  int (*get_device_)(int*, int);
  int (*retain_primary_)(void**, int);
  int (*load_library_)(void**, const void*, void*, void*, unsigned, void*, void*, unsigned);
  int (*get_kernel_)(void**, void*, const char*);
  int (*set_attribute_)(int, int, void*, int);
  int (*count_clusters_)(int*, void*, const LaunchConfig*);
  int (*launch_)(const LaunchConfig*, void*, void**, void**);
  int (*encode_tiled_)(TensorMap*, int, unsigned, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                       const uint32_t*, int, int, int, int);
};

}  // namespace tileops

// Stands in for the NVIDIA driver, and records what the launcher asks of it as lines of JSON.
#include <cstdint>
#include <cstdio>
#include <string>

struct Attribute {
  int id;
  alignas(8) unsigned value[16];
};

struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned attribute_count;
};

static std::string record;
static thread_local void* current = nullptr;

extern "C" {
int load_status = 0, launch_status = 0, largest_cluster = 16;

const char* take_record() {
  static std::string taken;
  taken = std::move(record);
  record.clear();
  return taken.c_str();
}

int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_STAND_IN", 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuCtxGetCurrent(void** context) { return *context = current, 0; }
int cuCtxSetCurrent(void* context) { return current = context, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &record, 0; }
bool has_context() { return current; }
int cuLibraryLoadData(void**, const void*) { return load_status; }
int cuLibraryGetKernel(void** kernel, void*, const char* name) { return *kernel = new std::string(name), 0; }
int cuKernelSetAttribute(int, int, void*, int) { return 0; }
int cuTensorMapEncodeTiled() { return 0; }

int cuOccupancyMaxActiveClusters(int* count, void*, const Config* config) {
  return *count = int(config->attributes[0].value[0]) <= largest_cluster, 0;
}

int cuLaunchKernelEx(const Config* config, void* kernel, void** params, void**) {
  unsigned cluster = 1, early = 0;
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    auto& attribute = config->attributes[i];
    (attribute.id == 4 ? cluster : early) = attribute.value[0];
  }
  if (launch_status) return launch_status;
  char line[512];
  snprintf(line, sizeof line, R"({"name": "%s", "grid": %u, "block": %u, "cluster": %u, "early": %u, "first": %ld})",
           static_cast<std::string*>(kernel)->c_str(), config->grid[0], config->block[0], cluster, early,
           *static_cast<int64_t*>(params[0]));
  record += line + std::string("\n");
  return 0;
}
}

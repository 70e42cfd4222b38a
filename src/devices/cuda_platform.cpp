// CUDA, without linking it: PyTorch's hooks, and NVIDIA's two driver libraries for what those don't tell.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "capture/capture.h"
#include "cluster/assumed.h"
#include "devices/platform.h"
#include "tutti/error.h"

namespace tutti {
namespace {

/// A C++ program links only PyTorch's CPU half. ATen looks for the other once, so it must be there from the start.
[[maybe_unused]] const bool kLoadedCuda =
    (access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0) &&
    dlopen((folder_of(reinterpret_cast<const void*>(&at::globalContext)) + "libtorch_cuda.so").c_str(), RTLD_LAZY) !=
        nullptr;

/// Whether the library has the function, and that returns 0.
template <typename... Arguments>
bool call(const char* library, const char* function, Arguments... arguments) {
  void* const handle = dlopen(library, RTLD_LAZY);
  void* const symbol = handle != nullptr ? dlsym(handle, function) : nullptr;
  return symbol != nullptr && reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...) == 0;
}

/// Of the CUDA runtime that PyTorch has loaded.
template <typename Function>
Function* runtime_function(const char* name) {
  static void* const library =
      dlopen((folder_of(reinterpret_cast<const void*>(&at::globalContext)) + "libc10_cuda.so").c_str(), RTLD_LAZY);
  // A preloaded library comes first.
  void* symbol = dlsym(RTLD_DEFAULT, name);
  if (symbol == nullptr && library != nullptr) symbol = dlsym(library, name);
  TORCH_CHECK(symbol != nullptr, "the CUDA runtime has no ", name);
  return reinterpret_cast<Function*>(symbol);
}

/// What one of the driver's functions for the purpose says about a GPU, or nothing.
std::string ask_driver(const char* function, int index) {
  constexpr const char* kDriver = "libcuda.so.1";
  std::array<char, 256> text{};
  int device = 0;
  const bool known = call(kDriver, "cuDeviceGet", &device, index) &&
                     call(kDriver, function, text.data(), static_cast<int>(text.size()) - 1, device);
  return known ? text.data() : "";
}

bool have_nvlink(const std::string& first, const std::string& second) {
  constexpr const char* kManagement = "libnvidia-ml.so.1";
  constexpr int kNvlinkCapability = 2;
  static const bool started = call(kManagement, "nvmlInit_v2");
  void* one = nullptr;
  void* other = nullptr;
  int status = -1;
  return started && call(kManagement, "nvmlDeviceGetHandleByPciBusId_v2", first.c_str(), &one) &&
         call(kManagement, "nvmlDeviceGetHandleByPciBusId_v2", second.c_str(), &other) &&
         call(kManagement, "nvmlDeviceGetP2PStatus", one, other, kNvlinkCapability, &status) && status == 0;
}

/// Null if tutti was built without that library.
BeginCapture capture_function() {
  static void* const library =
      dlopen((folder_of(reinterpret_cast<const void*>(&cuda_platform)) + "libtutti_cuda.so").c_str(), RTLD_NOW);
  return library != nullptr ? reinterpret_cast<BeginCapture>(dlsym(library, kCaptureSymbol)) : nullptr;
}

class CudaPlatform final : public Platform {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  std::string name(int index) const override { return "cuda:" + std::to_string(index); }

  void open(std::span<const int> indices, const Config& /*config*/) override {
    const int count = visible_gpus();
    if (const int last = std::ranges::max(indices); last >= count) {
      throw DeviceError("the pool is to have " + name(last) + ", but PyTorch sees " + std::to_string(count) +
                        " GPUs. Check nvidia-smi, CUDA_VISIBLE_DEVICES and that PyTorch is a CUDA build, or set "
                        "TUTTI_DEVICES to other devices.");
    }
    at::globalContext().lazyInitDevice(c10::kCUDA);
  }

  std::string identity(int index) const override { return gpu_model(index) + " " + address_of(index); }

  Topology topology(std::span<const int> indices) const override {
    std::vector<std::string> addresses;
    addresses.reserve(indices.size());
    for (const int index : indices) addresses.push_back(address_of(index));
    Topology topology = read_topology("/", addresses);
    for (size_t a = 0; a < indices.size(); ++a) {
      for (size_t b = 0; b < indices.size(); ++b) {
        if (a != b && have_nvlink(addresses[a], addresses[b])) topology.nvlinks.emplace(indices[a], indices[b]);
      }
    }
    return topology;
  }

  int64_t budget(int index, int64_t cap) override {
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    const c10::DeviceGuard current(device);
    c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(c10::kCUDA);
    const auto stats = allocator.getDeviceStats(device.index());
    const int64_t free = static_cast<int64_t>(allocator.getMemoryInfo(device.index()).first) +
                         stats.reserved_bytes.front().current - stats.allocated_bytes.front().current;
    return cap > 0 ? std::min(cap, usable_of(free)) : usable_of(free);
  }

  c10::Allocator* pinned_allocator() const override { return at::globalContext().getPinnedMemoryAllocator(c10::kCUDA); }
  /// PyTorch enables peer access at its first copy, and tells its allocator, which may have to map its memory for that.
  void connect(const c10::Stream& first, const c10::Stream& second) override {
    const c10::MultiStreamGuard current(std::array{first, second});
    const at::Tensor one = at::empty({1}, at::TensorOptions(first.device()));
    const at::Tensor other = at::empty({1}, at::TensorOptions(second.device()));
    one.copy_(other, true);
    other.copy_(one, true);
  }

  void pull(std::byte* target, const std::byte* source, int from, int64_t bytes, const c10::Stream& stream) override {
    static auto* const copy = runtime_function<int(void*, int, const void*, int, size_t, void*)>("cudaMemcpyPeerAsync");
    const c10::DeviceGuard current(stream.device());
    if (const int error = copy(target, stream.device_index(), source, from, bytes, stream.native_handle());
        error != 0) {
      // Otherwise PyTorch would blame its next launch.
      runtime_function<int()>("cudaGetLastError")();
      TORCH_CHECK(false, "CUDA error: ", runtime_function<const char*(int)>("cudaGetErrorString")(error));
    }
  }

  KernelCompiler* compiler(int index) override { return nvrtc_compiler(index); }
  bool captures() const override { return capture_function() != nullptr; }
  std::unique_ptr<Capture> begin_capture(const c10::Stream& stream) override {
    return std::unique_ptr<Capture>(capture_function()(stream));
  }
  bool computes_on_host() const override { return false; }
  void graph_finished() override {}

 private:
  static std::string address_of(int index) { return ask_driver("cuDeviceGetPCIBusId", index); }
};

}  // namespace

Platform& cuda_platform() {
  static auto* const platform = new CudaPlatform;
  return *platform;
}

std::string gpu_model(int index) { return ask_driver("cuDeviceGetName", index); }

void release_cached_gpu_memory() { c10::getDeviceAllocator(c10::kCUDA)->emptyCache(); }

int visible_gpus() { return at::hasCUDA() ? static_cast<int>(at::detail::getCUDAHooks().deviceCount()) : 0; }

}  // namespace tutti

// Captures on CUDA. This is the one file that links PyTorch's CUDA half, so it is a library of its own.
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <dlfcn.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "capture/capture.h"

namespace at::cuda {
// Its header would bring in those of cuBLAS, cuSPARSE and cuSOLVER.
TORCH_CUDA_CPP_API void clearCublasWorkspaces();  // NOLINT(readability-identifier-naming)
}  // namespace at::cuda

namespace tutti {
namespace {

/// PyTorch warns of a graph without kernels, which the last one is.
class Unheard final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

bool is_on_device(const void* address) {
  cudaPointerAttributes attributes{};
  C10_CUDA_CHECK(cudaPointerGetAttributes(&attributes, address));
  return attributes.type == cudaMemoryTypeDevice;
}

/// CUDA allows such a node, but by the next launch that memory holds something else.
bool uses_host(cudaGraphNode_t node) {
  cudaGraphNodeType type{};
  C10_CUDA_CHECK(cudaGraphNodeGetType(node, &type));
  if (type != cudaGraphNodeTypeMemcpy) return type == cudaGraphNodeTypeHost;
  cudaMemcpy3DParms copy{};
  C10_CUDA_CHECK(cudaGraphMemcpyNodeGetParams(node, &copy));
  return !is_on_device(copy.srcPtr.ptr) || !is_on_device(copy.dstPtr.ptr);
}

/// One library serves CUDA 12 and 13, which have it under different names. They differ only in what is null here.
cudaError_t get_capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status, cudaGraph_t* graph) {
  using Function = cudaError_t(cudaStream_t, cudaStreamCaptureStatus*, void*, cudaGraph_t*, void*, void*, void*);
  static void* const in_cuda_12 = dlsym(RTLD_DEFAULT, "cudaStreamGetCaptureInfo_v2");
  static void* const symbol = in_cuda_12 != nullptr ? in_cuda_12 : dlsym(RTLD_DEFAULT, "cudaStreamGetCaptureInfo");
  TORCH_CHECK(symbol != nullptr, "the CUDA runtime has no cudaStreamGetCaptureInfo");
  return reinterpret_cast<Function*>(symbol)(stream, status, nullptr, graph, nullptr, nullptr, nullptr);
}

/// Older versions of PyTorch have no pools of pinned memory.
void leave_pinned_pool(auto& allocator, const at::cuda::MempoolId_t& pool) {
  if constexpr (requires { allocator.end_allocate_to_pool(pool); }) {
    allocator.end_allocate_to_pool(pool);
    allocator.release_pool(pool);
  }
}

class CudaCapture final : public Capture {
 public:
  explicit CudaCapture(const c10::Stream& stream)
      : stream_(stream), generator_(at::cuda::detail::getDefaultCUDAGenerator(stream.device_index())) {
    TORCH_CHECK(c10::cuda::CUDACachingAllocator::name() == "native", "PyTorch's allocator is not its native one");
    // A graph must have its cuBLAS workspace in its own pool, since any other may be freed before it is.
    at::cuda::clearCublasWorkspaces();
    const std::scoped_lock lock(generator_.mutex());
    // The graphs then share no seed with any others, and a failed capture leaves the script's state alone.
    scripts_state_ = generator_.graphsafe_get_state();
    generator_.graphsafe_set_state(generator_.clone());
  }

  ~CudaCapture() override {
    if (!scripts_state_.defined()) return;
    try {
      finish();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its owner knows already that it has failed
    }
  }

  CudaCapture(const CudaCapture&) = delete;
  CudaCapture& operator=(const CudaCapture&) = delete;

  void begin() {
    graphs_.push_back(std::make_unique<at::cuda::CUDAGraph>());
    graphs_.back()->capture_begin(pool_, cudaStreamCaptureModeThreadLocal);
    is_open_ = true;
  }

  int cut() override {
    const std::vector<cudaGraphNode_t> added = nodes();
    if (added.empty()) return kEmpty;
    TORCH_CHECK(std::ranges::none_of(added, uses_host), "a kernel copies from or to the host's memory");
    end();
    begin();
    return static_cast<int>(graphs_.size()) - 2;
  }

  /// The last graph has no kernels. It keeps the pool alive if it is the only one.
  void finish() override {
    {
      const std::scoped_lock lock(generator_.mutex());
      generator_.graphsafe_set_state(std::exchange(scripts_state_, {}));
    }
    at::cuda::clearCublasWorkspaces();
    Unheard unheard;
    const c10::WarningUtils::WarningHandlerGuard quietly(&unheard);
    if (is_open_) end();
    bytes_ = reserved() - reserved_before_;
  }

  int64_t bytes() const override { return std::max<int64_t>(bytes_, 0); }

  Generator generator() override {
    const std::scoped_lock lock(generator_.mutex());
    const at::PhiloxCudaState state = generator_.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
    TORCH_CHECK(state.captured_, "the generator takes no part in the capture");
    const auto integer_at = [&](int64_t* address) {
      return at::for_blob(address, {})
          .options(at::TensorOptions(stream_.device()).dtype(at::kLong))
          .target_device(stream_.device())
          .make_tensor();
    };
    return {integer_at(state.seed_.ptr), integer_at(state.offset_.ptr), state.offset_intragraph_};
  }

  /// `replay` would launch two more kernels, to write a seed that the graph overwrites.
  void launch(int graph, const c10::Stream& stream) override {
    C10_CUDA_CHECK(cudaGraphLaunch(graphs_[graph]->raw_cuda_graph_exec(), c10::cuda::CUDAStream(stream)));
  }

 private:
  int64_t reserved() const {
    return c10::cuda::CUDACachingAllocator::getDeviceStats(stream_.device_index()).reserved_bytes.front().current;
  }

  /// Of the open graph.
  std::vector<cudaGraphNode_t> nodes() const {
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    C10_CUDA_CHECK(get_capture_info(stream_, &status, &graph));
    TORCH_CHECK(status == cudaStreamCaptureStatusActive, "a kernel did what CUDA does not allow in a capture");
    size_t count = 0;
    C10_CUDA_CHECK(cudaGraphGetNodes(graph, nullptr, &count));
    std::vector<cudaGraphNode_t> found(count);
    if (count > 0) C10_CUDA_CHECK(cudaGraphGetNodes(graph, found.data(), &count));
    return found;
  }

  void end() {
    is_open_ = false;
    try {
      graphs_.back()->capture_end();
    } catch (const c10::Error&) {
      leave_pool();
      throw;
    }
  }

  /// Where a capture fails, some versions of PyTorch go on allocating from its pool, and never release that.
  void leave_pool() const {
    static_cast<void>(cudaGetLastError());
    try {
      c10::cuda::CUDACachingAllocator::endAllocateToPool(stream_.device_index(), pool_);
      c10::cuda::CUDACachingAllocator::releasePool(stream_.device_index(), pool_);
      leave_pinned_pool(*at::getHostAllocator(at::kCUDA), pool_);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): this version has left the pool by itself
    }
  }

  c10::cuda::CUDAStream stream_;
  at::cuda::MempoolId_t pool_ = at::cuda::graph_pool_handle();
  at::Generator generator_;
  /// Undefined once the capture is over.
  at::Generator scripts_state_;
  std::vector<std::unique_ptr<at::cuda::CUDAGraph>> graphs_;
  bool is_open_ = false;
  int64_t reserved_before_ = reserved();
  int64_t bytes_ = 0;
};

}  // namespace
}  // namespace tutti

extern "C" __attribute__((visibility("default"))) tutti::Capture* tutti_begin_capture(const c10::Stream& stream) {
  auto capture = std::make_unique<tutti::CudaCapture>(stream);
  capture->begin();
  return capture.release();
}

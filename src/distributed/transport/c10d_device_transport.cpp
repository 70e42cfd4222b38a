#include <ATen/ops/from_blob.h>

#include <array>
#include <cstdlib>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/transport/transport.h"
#include "tutti/error.h"

namespace tutti {
namespace {

constexpr std::array<std::pair<const char*, const char*>, 9> kNcclSettings{{
    // Only such a communicator can be aborted while a call waits for a peer.
    {"TORCH_NCCL_USE_COMM_NONBLOCKING", "1"},
    {"TORCH_NCCL_BLOCKING_WAIT", "0"},
    // Its watchdog would abort the process. `has_failed` asks for the error instead.
    {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"},
    {"TORCH_NCCL_RETHROW_CUDA_ERRORS", "0"},
    {"TORCH_NCCL_ENABLE_MONITORING", "0"},
    // The request for a dump stays in torchrun's store, where every restart would find it.
    {"TORCH_NCCL_DUMP_ON_TIMEOUT", "0"},
    {"TORCH_FR_DUMP_ON_TIMEOUT", "0"},
    // The flight recorder may take the GIL for a traceback.
    {"TORCH_FR_BUFFER_SIZE", "0"},
    {"TORCH_NCCL_TRACE_BUFFER_SIZE", "0"},
}};

/// The backend would tell the allocator of its stream, which then reuses the memory later than the plan says.
at::Tensor unowned(const at::Tensor& bytes) {
  return at::for_blob(bytes.mutable_data_ptr(), bytes.sizes())
      .options(bytes.options())
      .target_device(bytes.device())
      .make_tensor();
}

/// With NCCL, `wait` only makes the current stream wait.
class C10dDeviceTransport final : public DeviceTransport {
 public:
  explicit C10dDeviceTransport(c10::intrusive_ptr<c10d::Backend> backend) : backend_(std::move(backend)) {
    if (!backend_) throw Error("no backend was made for an accelerator.");
    coalesces_ = backend_->supportsCoalescing();
  }

  /// Outside a group, NCCL's backend would make a communicator for each pair.
  void exchange(std::span<const Piece> pieces) override {
    if (coalesces_) backend_->startCoalescing();
    for (const auto& [bytes, peer, sends] : pieces) {
      std::vector tensors{coalesces_ ? unowned(bytes) : bytes};
      const auto work = sends ? backend_->send(tensors, peer, 0) : backend_->recv(tensors, peer, 0);
      if (!coalesces_) work->wait();
    }
    if (coalesces_) backend_->endCoalescing()->wait();
  }

  bool has_collectives() const override { return coalesces_; }

  void all_to_all(std::span<const Piece> pieces) override {
    std::vector inputs(backend_->getSize(), unowned(pieces.front().bytes).narrow(0, 0, 0));
    std::vector outputs = inputs;
    for (const auto& [bytes, peer, sends] : pieces) (sends ? inputs : outputs).at(peer) = unowned(bytes);
    backend_->alltoall(outputs, inputs)->wait();
  }

  void all_gather(const at::Tensor& all, const at::Tensor& own) override {
    at::Tensor output = unowned(all);
    at::Tensor input = unowned(own);
    backend_->_allgather_base(output, input)->wait();
  }

  bool has_failed() override { return coalesces_ && backend_->getError() != c10d::ErrorType::SUCCESS; }

  void abort() override { backend_->abort(); }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  bool coalesces_ = false;
};

}  // namespace

DeviceTransports c10d_transports(const DeviceBackends& backends) {
  if (!backends.make) return {};
  for (const auto& [name, value] : kNcclSettings) setenv(name, value, 1);
  return {backends.type, [make = backends.make](const std::string& name, int rank, int size) {
            return std::make_unique<C10dDeviceTransport>(make(name, rank, size));
          }};
}

}  // namespace tutti

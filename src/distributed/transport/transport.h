// All that tutti needs of c10d, whose headers take long to compile.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tutti/machines.h"

namespace tutti {

/// Everything here may throw, and a wait or a call to the store may hang, if a machine has gone.
class Transport {
 public:
  /// A send or a receive that is under way. It holds its tensor.
  class Work {
   public:
    virtual ~Work() = default;
    /// Once only. It has no deadline.
    virtual void wait() = 0;
    /// Makes another thread's `wait` throw, be that under way or yet to come.
    virtual void abort() = 0;
  };

  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Of contiguous tensors on the host. What has one tag arrives in order, and may be shorter than the room for it.
  virtual std::unique_ptr<Work> send(const at::Tensor& tensor, int peer, int tag) = 0;
  virtual std::unique_ptr<Work> receive(const at::Tensor& tensor, int peer, int tag) = 0;

  /// The store that all the machines share. One thread at a time.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Returns the value that the key has afterwards.
  virtual std::string set_if_absent(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> find(const std::string& key) = 0;
  /// The keys must be there.
  virtual std::vector<std::string> get(const std::vector<std::string>& keys) = 0;
};

/// One accelerator's way to those of other machines. Its copies are queued on the current stream, and have no tags.
class DeviceTransport {
 public:
  /// Contiguous bytes, which must last until the stream has passed their copy.
  struct Piece {
    at::Tensor bytes;
    int peer = 0;
    bool sends = false;
  };

  virtual ~DeviceTransport() = default;

  /// If it has no collectives, it makes the copies one after another, so all ranks must list them in one order.
  virtual void exchange(std::span<const Piece> pieces) = 0;

  virtual bool has_collectives() const = 0;
  /// Every rank calls these two. The first takes at most one piece each way for a peer.
  virtual void all_to_all(std::span<const Piece> pieces) = 0;
  virtual void all_gather(const at::Tensor& all, const at::Tensor& own) = 0;

  /// Any thread may call these two. The first says whether a copy that was queued earlier has failed.
  virtual bool has_failed() = 0;
  virtual void abort() = 0;
};

/// As `DeviceBackends`.
struct DeviceTransports {
  c10::DeviceType type = c10::kCUDA;
  std::function<std::unique_ptr<DeviceTransport>(const std::string& name, int rank, int size)> make{};
};

/// It sets the environment variables that keep PyTorch's NCCL backend from blocking a thread or ending the process.
DeviceTransports c10d_transports(const DeviceBackends& backends);

/// Throws `Error` unless the backend is Gloo's.
std::unique_ptr<Transport> c10d_transport(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<c10d::Backend>& backend);

}  // namespace tutti

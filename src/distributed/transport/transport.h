// All that tutti needs of c10d, whose headers take long to compile.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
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
  virtual ~DeviceTransport() = default;
  virtual void send(const at::Tensor& tensor, int peer) = 0;
  virtual void receive(const at::Tensor& tensor, int peer) = 0;
  virtual void abort() = 0;
};

/// As `DeviceBackends`.
struct DeviceTransports {
  c10::DeviceType type = c10::kCUDA;
  std::function<std::unique_ptr<DeviceTransport>(const std::string& name, int rank, int size)> make{};
};

DeviceTransports c10d_transports(const DeviceBackends& backends);

/// Throws `Error` unless the backend is Gloo's.
std::unique_ptr<Transport> c10d_transport(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<c10d::Backend>& backend);

}  // namespace tutti

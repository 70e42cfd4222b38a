// One pool out of the devices of several machines, each of which runs one process:
//
//   tutti::join_machines(store, backend);
//   if (backend->getRank() != 0) return tutti::serve();
//   train();  // as on one machine
//   tutti::dismiss_machines(0);
//
// c10d has no authentication, so the network must be a trusted one.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <string>

#include "tutti/error.h"
#include "tutti/export.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace tutti {

/// How accelerators of one type reach those of other machines directly. Without `make`, all goes by way of the hosts.
struct DeviceBackends {
  c10::DeviceType type = c10::kCUDA;
  /// Is called once or twice for each such accelerator when a pool starts, on a thread of tutti's whose current device
  /// that is. It returns a backend such as NCCL's, for `rank` among `size`, on a connection of its own to a part of the
  /// store that is called `name`. One that does not support coalescing need only send and receive.
  std::function<c10::intrusive_ptr<c10d::Backend>(const std::string& name, int rank, int size)> make{};
};

/// Every process calls this once, before it uses `tutti::device()`. It waits for the others, and throws `DeviceError`
/// if their versions of tutti or PyTorch differ. From then on the store and the backend are tutti's alone. `backend` is
/// Gloo's, and `store` must hold no keys of an earlier job.
TUTTI_API void join_machines(const c10::intrusive_ptr<c10d::Store>& store,
                             const c10::intrusive_ptr<c10d::Backend>& backend, const DeviceBackends& direct = {});

/// On every rank but 0: serves this machine's devices until it is dismissed, and returns the status that rank 0 gave.
/// Throws `DeviceError`, naming the machine, if any is lost.
TUTTI_API int serve();

/// On rank 0: waits briefly for what was launched, and ends every other rank's `serve`. Without this call, they are
/// dismissed with status 0 when the process exits.
TUTTI_API void dismiss_machines(int status);

}  // namespace tutti

// The public functions that join machines into one pool.
#include "tutti/machines.h"

#include <unistd.h>

#include <cstdlib>

#include "backend/recorder.h"
#include "devices/remote/workers.h"
#include "runtime/remote/server.h"

namespace tutti {
namespace {

struct Joined {
  std::shared_ptr<Mesh> mesh;
  /// Only on rank 0.
  std::shared_ptr<Workers> workers;
  pid_t process = getpid();
};

std::atomic<const Joined*> joined = nullptr;

}  // namespace

void join_machines(const c10::intrusive_ptr<c10d::Store>& store, const c10::intrusive_ptr<c10d::Backend>& backend,
                   const DeviceBackends& direct) {
  if (joined != nullptr) throw Error("this process has joined its machines already.");
  Joined made{Mesh::join(c10d_transport(store, backend), Config().timeout_seconds), nullptr};
  try {
    const Config config = Recorder::get().settings_before_start();
    made.mesh->set_timeout(config.timeout_seconds);
    if (config.direct_links) made.mesh->device_transports = c10d_transports(direct);
  } catch (const Error& error) {
    // The others would otherwise hear only that this machine has gone.
    made.mesh->lose(error);
    made.mesh->close();
    throw;
  }
  if (made.mesh->rank() == 0 && made.mesh->size() > 1) {
    made.workers = std::make_shared<Workers>(made.mesh);
    Recorder::get().adopt(made.workers);
    std::atexit([] { dismiss_machines(0); });
  }
  joined = new Joined(std::move(made));
}

int serve() {
  const Joined* const own = joined;
  if (own == nullptr || own->mesh->rank() == 0) throw Error("serve() is for the ranks above 0, after join_machines().");
  return serve(own->mesh, Recorder::get().settings_before_start());
}

void dismiss_machines(int status) {
  const Joined* const own = joined;
  if (own == nullptr || !own->workers || own->process != getpid()) return;
  Recorder::shut_down();
  own->workers->dismiss(status);
}

}  // namespace tutti

// The public functions that join machines into one pool.
#include "tutti/machines.h"

#include <unistd.h>

#include <cstdlib>

#include "backend/device/context.h"
#include "distributed/execution/server.h"
#include "distributed/transport/workers.h"

namespace tutti {
namespace {

struct Joined {
  std::shared_ptr<ProcessGroup> process_group;
  /// Only on rank 0.
  std::shared_ptr<Workers> workers;
  pid_t process = getpid();
};

std::atomic<const Joined*> joined = nullptr;

}  // namespace

void join_machines(const c10::intrusive_ptr<c10d::Store>& store, const c10::intrusive_ptr<c10d::Backend>& backend,
                   const DeviceBackends& direct) {
  if (joined != nullptr) throw Error("this process has joined its machines already.");
  Joined made{ProcessGroup::join(c10d_transport(store, backend), Config().timeout_seconds), nullptr};
  try {
    const Config config = Context::get().settings_before_start();
    made.process_group->set_timeout(config.timeout_seconds);
    if (config.direct_links) made.process_group->device_transports = c10d_transports(direct);
  } catch (const Error& error) {
    // The others would otherwise hear only that this machine has gone.
    made.process_group->lose(error);
    made.process_group->close();
    throw;
  }
  if (made.process_group->rank() == 0 && made.process_group->size() > 1) {
    made.workers = std::make_shared<Workers>(made.process_group);
    Context::get().adopt(made.workers);
    std::atexit([] { dismiss_machines(0); });
  }
  joined = new Joined(std::move(made));
}

int serve() {
  const Joined* const own = joined;
  if (own == nullptr || own->process_group->rank() == 0)
    throw Error("serve() is for the ranks above 0, after join_machines().");
  return serve(own->process_group, Context::get().settings_before_start());
}

void dismiss_machines(int status) {
  const Joined* const own = joined;
  if (own == nullptr || !own->workers || own->process != getpid()) return;
  Context::shut_down();
  own->workers->dismiss(status);
}

}  // namespace tutti

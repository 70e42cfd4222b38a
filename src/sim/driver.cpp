// What the library exports: the driver of control.h, and the functions of testing.h.
#include <algorithm>
#include <atomic>

#include "sim/capture.h"
#include "sim/control.h"
#include "sim/copy.h"
#include "sim/kernel.h"
#include "sim/memory.h"
#include "sim/pinned.h"
#include "sim/streams.h"
#include "sim/testing.h"
#include "sim/world.h"

namespace tutti::sim {
namespace {

std::atomic<HostCompiler> given_compiler = nullptr;
std::atomic<bool> pushes_copies = false;

void follow(c10::Stream earlier, c10::Stream later) {
  Event event;
  record(event, earlier);
  wait(later, event);
}

class WorldDriver final : public Driver {
 public:
  void set_capacity(int device, int64_t bytes) override { Locked()->devices[checked_index(device)].capacity = bytes; }
  void set_link_faults(const LinkFault* faults, int count) override {
    const Locked world;
    world->link_faults.assign(faults, faults + count);
    world->graphs = 0;
  }
  void count_graph() override { ++Locked()->graphs; }
  c10::Allocator* pinned_allocator() override { return sim::pinned_allocator(); }

  void pull(Bytes target, int to, const std::byte* source, int from) override {
    const Bytes bytes(const_cast<std::byte*>(source), target.size());
    if (!pushes_copies || from == to) return copy_over_link(to, to, target, from, bytes);
    follow(current_stream(to), default_stream(from));
    copy_over_link(from, to, target, from, bytes);
    follow(default_stream(from), current_stream(to));
  }

  void launch(std::string_view name, Tensors reads, Tensors writes,
              std::function<void(Tensors, Tensors)> body) override {
    sim::launch(name, reads, writes, std::move(body));
  }

  std::unique_ptr<Capture> begin_capture(const c10::Stream& stream) override {
    return std::make_unique<StreamCapture>(stream);
  }

  HostCompiler host_compiler() override { return given_compiler; }
};

void forget_faults(World& world) {
  world.countdowns = {};
  world.is_out_of_memory = false;
  world.stalls.clear();
  world.violations = 0;
  for (Device& device : world.devices) {
    device.failure.reset();
    device.violation.clear();
  }
}

}  // namespace
}  // namespace tutti::sim

using tutti::sim::Locked;

tutti::sim::Driver* tutti_sim_driver() {
  static tutti::sim::WorldDriver driver;
  return &driver;
}

void tutti_sim_inject(int32_t kind, int64_t nth) {
  const Locked world;
  if (kind >= 0 && std::cmp_less(kind, world->countdowns.size())) world->countdowns[kind] = nth;
}

int32_t tutti_sim_injection_pending() {
  const Locked world;
  return std::any_of(world->countdowns.begin(), world->countdowns.end(), [](int64_t left) { return left > 0; }) ? 1 : 0;
}

void tutti_sim_reset() { tutti::sim::complete_everything(tutti::sim::forget_faults); }

void tutti_sim_use_compiler(tutti::sim::HostCompiler compiler) { tutti::sim::given_compiler = compiler; }

void tutti_sim_log_streams(const char* path) { Locked()->log.open(path); }

void tutti_sim_log(int32_t device, const char* text) { Locked()->write_log(tutti::sim::current_stream(device), text); }

int64_t tutti_sim_take_stream(int32_t device) { return tutti::sim::pooled_stream(device, false).id(); }

void tutti_sim_push_copies() { tutti::sim::pushes_copies = true; }

int64_t tutti_sim_kernels() { return Locked()->kernels; }

int64_t tutti_sim_launches(const char* op) {
  const Locked world;
  const auto found = world->launches.find(op);
  return found == world->launches.end() ? 0 : found->second;
}

int64_t tutti_sim_copies() { return Locked()->copies; }

int64_t tutti_sim_staged_copies() { return Locked()->staged_copies; }

int64_t tutti_sim_refusals() {
  const Locked world;
  int64_t total = 0;
  for (const tutti::sim::Device& device : world->devices) total += device.refused_allocations;
  return total;
}

int64_t tutti_sim_violations() { return Locked()->violations; }

const char* tutti_sim_ops() {
  thread_local std::string text;
  text.clear();
  const Locked world;
  for (const std::string& op : world->ops) text.append(text.empty() ? "" : "\n").append(op);
  return text.c_str();
}

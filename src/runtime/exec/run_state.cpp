#include "runtime/exec/run_state.h"

#include <utility>

#include "runtime/exec/division.h"

namespace tutti {

RunState::RunState(std::shared_ptr<const Program> planned, Launch launched, std::shared_ptr<Hardware> devices)
    : whole(std::move(planned)),
      program(whole && whole->division ? whole->division->own : whole),
      launch(std::move(launched)),
      hardware(std::move(devices)),
      values(program.get()),
      inputs(whole.get(), program.get(), launch),
      progress(program.get(), hardware->cluster()),
      faults(whole.get(), program.get(), launch, *hardware, progress),
      tallies(hardware->size()) {
  for (int device = 0; device < hardware->size(); ++device) {
    if (hardware->is_local(device)) tallies[device].bytes_from.resize(tallies.size());
  }
  if (progress.has_events()) timer = std::make_shared<DeviceTimer>(hardware->size());
  if (program) record.spans.resize(program->kernels.size());
}

void RunState::settle_checks() {
  checks.settle([&](const Checks::Check& check) {
    const int device = node(check.node).device;
    std::string wrong;
    try {
      check.ready.doze();
      wrong = check.judge();
    } catch (const std::exception& error) {
      return faults.lose_device(device, error);
    }
    if (wrong.empty()) return;
    faults.taint(check.node);
    if (check.sender == kHost) return faults.fail_at(check.node, std::runtime_error(wrong));
    faults.fail(
        Failure{"the link from " + hardware->name_of_link(check.sender, device) + " " + wrong +
                    ", though it passed its check at the start. The optimizer's step was dropped, if there was one, "
                    "and the link now goes through the host. " +
                    link_remedy(),
                Failure::Kind::kDevice});
    hardware->link(check.sender, device).avoid_direct_copies();
    faults.taint_all();
  });
}

}  // namespace tutti

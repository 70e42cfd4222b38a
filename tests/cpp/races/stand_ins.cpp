// In place of sources that are slow under the sanitizer, to run or to compile, and that the test has no use for.
#include "devices/speeds.h"
#include "runtime/gpu/call.h"

namespace tutti {

std::vector<Speeds> measure_devices(std::span<const std::shared_ptr<Device>> devices) {
  return std::vector<Speeds>(devices.size());
}

bool cores_are_busy() { return false; }

LinkSpeed measure_link(const Link& /*link*/, Device* /*from*/) { return {}; }

std::vector<LoweringRow> attention_lowerings() { return {}; }
std::vector<LoweringRow> norm_lowerings() { return {}; }
std::vector<LoweringRow> rnn_lowerings() { return {}; }

}  // namespace tutti

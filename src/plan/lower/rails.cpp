#include "plan/lower/rails.h"

#include <algorithm>

namespace tutti {
namespace {

int64_t length_at(const Ints& offsets, int64_t place) { return offsets[place + 1] - offsets[place]; }

/// As one more repeat of the last copy, if it can be.
void append_range(Rails::Copies& copies, const Pulls::Copy& next) {
  if (copies.empty() || copies.back().from != next.from || copies.back().count != next.count)
    return copies.push_back(next);
  Pulls::Copy& last = copies.back();
  if (last.repeats == 1) {
    last.source_step = next.source - last.source;
    last.target_step = next.target - last.target;
  }
  if (next.source != last.source + last.repeats * last.source_step ||
      next.target != last.target + last.repeats * last.target_step)
    return copies.push_back(next);
  ++last.repeats;
}

}  // namespace

std::optional<Rails> Rails::of(const Line& line, const Cluster& cluster, int receiver) {
  const Shards& senders = *line.from.shards;
  if (cluster.ranks() == 1 || !std::ranges::equal(senders, *line.to.shards, {}, &Shard::device, &Shard::device))
    return std::nullopt;
  std::vector<int> devices(senders.size());
  std::ranges::transform(senders, devices.begin(), [&](const Shard& shard) { return line.source(shard, receiver); });
  const auto is_in_first = [&](int device) { return !cluster.crosses(device, devices.front()); };
  const auto width = static_cast<int>(std::ranges::count_if(devices, is_in_first));
  if (width == 1 || width == std::ssize(devices) || devices.size() % width != 0) return std::nullopt;
  for (int place = 1; place < std::ssize(devices); ++place) {
    if (cluster.crosses(devices[place - 1], devices[place]) != (place % width == 0)) return std::nullopt;
  }
  return Rails(std::move(devices), width, line.grid.place(receiver, line.axis));
}

int64_t Rails::slot(const Ints& offsets) {
  int64_t longest = 0;
  for (int64_t place = 0; place + 1 < std::ssize(offsets); ++place)
    longest = std::max(longest, length_at(offsets, place));
  return longest;
}

Rails::Copies Rails::gather_along_rail(const Ints& offsets) const {
  const int64_t size = slot(offsets);
  Copies copies;
  for (int64_t machine = 0; machine < machines(); ++machine)
    copies.push_back({devices_[place(machine, rail_)], 0, machine * size, length_at(offsets, place(machine, rail_))});
  return copies;
}

Rails::Copies Rails::gather_within_machine(const Ints& offsets) const {
  const int64_t size = slot(offsets);
  Copies copies;
  for (int64_t turn = 0; turn < width_; ++turn) {
    for (int64_t machine = 0; machine < machines(); ++machine) {
      const int64_t segment = place(machine, neighbour(turn));
      append_range(copies, {devices_[place(machine_, neighbour(turn))], machine * size, offsets[segment],
                            length_at(offsets, segment)});
    }
  }
  return copies;
}

Rails::Copies Rails::scatter_within_machine(const Ints& offsets) const {
  const int64_t size = slot(offsets);
  Copies copies;
  for (int64_t turn = 0; turn < width_; ++turn) {
    for (int64_t machine = 0; machine < machines(); ++machine) {
      const int64_t segment = place(machine, rail_);
      append_range(copies, {devices_[place(machine_, neighbour(turn))], offsets[segment],
                            (neighbour(turn) * machines() + machine) * size, length_at(offsets, segment)});
    }
  }
  return copies;
}

Rails::Copies Rails::scatter_along_rail(const Ints& offsets) const {
  Copies copies = stack_along_rail(length_at(offsets, place(machine_, rail_)));
  const int64_t size = slot(offsets);
  for (Pulls::Copy& copy : copies) copy.source = machine_ * size;
  return copies;
}

Rails::Copies Rails::stack_within_machine(int64_t count) const {
  Copies copies;
  for (int64_t turn = 0; turn < width_; ++turn)
    copies.push_back({devices_[place(machine_, neighbour(turn))], 0, neighbour(turn) * count, count});
  return copies;
}

Rails::Copies Rails::stack_along_rail(int64_t count) const {
  Copies copies;
  for (int64_t machine = 0; machine < machines(); ++machine)
    copies.push_back({devices_[place(machine, rail_)], 0, machine * count, count});
  return copies;
}

}  // namespace tutti

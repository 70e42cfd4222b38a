// A collective among several machines that each have several of its devices. The devices that have the same place in
// their machines form a *rail*, and only those exchange anything between machines. So an element enters a machine once.
//
//   all-gather        along the rail, then within the machine
//   a reduction       within the machine, which sums its share, then along the rail
#pragma once

#include <optional>
#include <vector>

#include "ir/collective.h"
#include "plan/lower/collectives.h"

namespace tutti {

/// The copies of one receiver. Each function takes the offsets of the segments that its line's devices have in the
/// whole buffer, with the end of the last. Between the two legs, a buffer has a slot of equal size for each machine.
class Rails {
 public:
  using Copies = std::vector<Pulls::Copy>;

  /// None unless the senders are the receivers, and all their machines have equally many, and more than one.
  static std::optional<Rails> of(const Line& line, const Cluster& cluster, int receiver);

  int64_t machines() const { return std::ssize(devices_) / width_; }
  int64_t width() const { return width_; }
  static int64_t slot(const Ints& offsets);

  Copies gather_along_rail(const Ints& offsets) const;
  Copies gather_within_machine(const Ints& offsets) const;

  /// Into a stack, with a row from each sender.
  Copies scatter_within_machine(const Ints& offsets) const;
  Copies scatter_along_rail(const Ints& offsets) const;
  /// The same for buffers that every receiver needs whole.
  Copies stack_within_machine(int64_t count) const;
  Copies stack_along_rail(int64_t count) const;

 private:
  Rails(std::vector<int> devices, int width, int place)
      : devices_(std::move(devices)), width_(width), machine_(place / width), rail_(place % width) {}

  int64_t place(int64_t machine, int64_t rail) const { return machine * width_ + rail; }
  /// Each receiver begins with its next neighbour, so that no sender has them all at once.
  int64_t neighbour(int64_t turn) const { return (rail_ + 1 + turn) % width_; }

  std::vector<int> devices_;
  int width_;
  /// The receiver's.
  int machine_;
  int rail_;
};

}  // namespace tutti

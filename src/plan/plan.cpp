#include "plan/plan.h"

namespace tutti {
namespace {

std::vector<Part> parts_of(const std::vector<Sharding>& shardings, const DeviceGroups& groups) {
  std::vector<Part> parts;
  for (int owner = 0; owner < std::ssize(shardings); ++owner) {
    for (const int device : shardings[owner].devices()) {
      if (groups.leader_of(device) == device) parts.push_back({owner, device});
    }
  }
  return parts;
}

std::vector<int> owners_of(const Graph& program, const std::vector<ValueId>& values, const std::vector<Part>& parts) {
  std::vector<int> owners(program.values.size(), -1);
  for (size_t i = 0; i < parts.size(); ++i) owners[values[i]] = parts[i].owner;
  return owners;
}

}  // namespace

std::vector<Part> Plan::input_parts() const { return parts_of(input_shardings, groups); }
std::vector<Part> Plan::output_parts() const { return parts_of(output_shardings, groups); }
std::vector<int> Plan::input_owners() const { return owners_of(program, program.inputs, input_parts()); }
std::vector<int> Plan::output_owners() const { return owners_of(program, program.outputs, output_parts()); }

}  // namespace tutti

// A pool's devices and links: opened, checked and measured.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cluster/assumed.h"
#include "cluster/cluster.h"
#include "devices/link.h"
#include "devices/link_check.h"

namespace tutti {

class ProcessGroup;
class Workers;

/// Any thread may use it. It changes no more once it is made, except that a link may stop being direct.
class Hardware {
 public:
  /// Opens the devices that `config` lists, or the machine's own, on the calling thread. It tells `doing` what it is
  /// about to do, which may hang if a driver does; `doing` may throw, to end it. Throws `DeviceError` if a device is
  /// missing.
  Hardware(const Config& config, const std::function<void(std::string)>& doing);

  /// One machine's view of a pool of several: its `own` devices in their place in `whole`, and stand-ins for the rest.
  /// Only rank 0 has `workers`.
  Hardware(const Hardware& own, Cluster whole, std::shared_ptr<ProcessGroup> process_group,
           std::shared_ptr<Workers> workers);

  /// Accelerators that do not exist. A step can be recorded for them, and nothing can run on them.
  explicit Hardware(Cluster imagined);
  bool is_imagined() const { return is_imagined_; }

  /// Null for a pool of one machine.
  ProcessGroup* process_group() const { return process_group_.get(); }
  Workers* workers() const { return workers_.get(); }

  int rank() const { return rank_; }
  /// Whether it is in this machine. `device` may be `kHost`.
  bool is_local(int device) const { return cluster_.rank_of(device) == rank_; }
  const std::string& name(int device) const { return cluster_.devices[device].name; }

  int size() const { return static_cast<int>(devices_.size()); }
  Device& device(int index) const { return *devices_[index]; }

  /// `from` may be `kHost`. There are no links if the machine's memory is shared, and none to another machine.
  Link& link(int from, int to) { return links_[(from == kHost ? 0 : from - first_ + 1) * specs_.size() + to - first_]; }

  /// The stream for reading an accelerator's finished values, which waits for none of its work.
  const c10::Stream& reading_stream(int index) const { return *reading_streams_[index - first_]; }

  const Cluster& cluster() const { return cluster_; }

  /// As `Config::graphs` and `Config::tunes`.
  bool uses_graphs() const { return uses_graphs_; }
  bool tunes() const { return tunes_; }

  /// What its speeds were taken from, if they were not measured.
  const std::optional<AssumedFigures>& assumed() const { return assumed_; }

  /// One for each direction of each pair of accelerators.
  const std::vector<LinkReport>& reports() const { return reports_; }

  /// One for each bad link, or for all that were not tried.
  const std::vector<std::string>& warnings() const { return warnings_; }

  /// For what is found about other machines, before the pool starts.
  void warn(std::string warning) { warnings_.push_back(std::move(warning)); }

  /// Of one machine's own devices: their budgets, less what another library has since taken of them.
  Ints budgets_now() const;

  /// `cuda:1 to cuda:0`
  std::string name_of_link(int from, int to) const;

  void graph_finished() const;

 private:
  void open_devices(const Config& config);
  void check_links(const Config& config, const std::function<void(std::string)>& doing);
  void assume(const AssumedFigures& figures);
  void measure_speeds(const std::vector<int64_t>& caps, const std::function<void(std::string)>& doing);
  void measure_links(const std::function<void(std::string)>& doing);
  void free_probes() const;
  void set_budgets(const std::vector<int64_t>& caps);
  std::vector<int> indices_of(const Platform& platform) const;

  std::shared_ptr<ProcessGroup> process_group_;
  std::shared_ptr<Workers> workers_;
  bool is_imagined_ = false;
  bool uses_graphs_ = false;
  bool tunes_ = false;
  int rank_ = 0;
  /// The first of this machine's devices. Only `devices_` and `cluster_` list the other machines' too.
  int first_ = 0;
  std::vector<DeviceSpec> specs_;
  /// For each device; null for a CPU.
  std::vector<Platform*> platforms_;
  /// What decides each one's speed.
  std::vector<std::string> identities_;
  std::vector<std::shared_ptr<Device>> devices_;
  std::vector<std::optional<c10::Stream>> reading_streams_;
  std::deque<Link> links_;
  Cluster cluster_;
  std::optional<AssumedFigures> assumed_;
  /// Freeing waits for every GPU. So it is done only where none can be stuck, in a probe or in an earlier pool's work.
  bool may_free_probes_ = false;
  std::vector<LinkReport> reports_;
  std::vector<std::string> warnings_;
};

}  // namespace tutti

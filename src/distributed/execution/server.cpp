#include "distributed/execution/server.h"

#include <c10/core/CPUAllocator.h>

#include <future>
#include <unordered_map>

#include "distributed/execution/flags.h"
#include "distributed/execution/run_requests.h"
#include "distributed/transport/direct_links.h"
#include "distributed/transport/workers.h"
#include "distributed/wire/codec.h"
#include "distributed/wire/validate.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/waiting.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// How long the calling thread waits for the server's to notice that the mesh is lost.
constexpr std::chrono::seconds kEnding{1};

/// Runs are done by an executor like rank 0's, so that tensors can be fetched meanwhile.
class Server : public std::enable_shared_from_this<Server> {
 public:
  explicit Server(std::shared_ptr<ProcessGroup> process_group) : process_group_(std::move(process_group)) {}

  int run(const Config& config) {
    own_ = std::make_shared<Hardware>(config, [](const std::string&) {});
    const PlainDispatch plain;
    while (!status_) {
      auto command = wire::decode<wire::Command>(process_group_->take(0, tags::kCommand));
      {
        const std::scoped_lock lock(mutex_);
        for (const wire::Handle handle : command.freed) {
          tensors_.erase(handle);
          plans_.erase(handle);
        }
      }
      for (int device = 0; device < own_->size() && command.resets_peaks; ++device) own_->device(device).reset_peak();
      std::visit([this](auto& body) { this->obey(body); }, command.body);
    }
    return *status_;
  }

 private:
  struct Kept {
    at::Tensor tensor;
    /// Among this machine's own.
    int device = 0;
  };

  struct Defined {
    std::shared_ptr<const Program> program;
    int numbers = 0;
  };

  template <typename Message>
  void reply(const Message& message, int tag = tags::kReply) {
    process_group_->wait(process_group_->post(wire::encode(message), 0, tag));
  }

  const Cluster& cluster() const {
    if (!pool_) wire::refuse("a command has come before the pool");
    return pool_->cluster();
  }

  /// Of one of the pool's devices among this machine's.
  int own_index(int device) const {
    const auto& devices = cluster().devices;
    if (device < 0 || device >= std::ssize(devices) || !pool_->is_local(device))
      wire::refuse("a tensor is for another machine");
    return device - static_cast<int>(std::ranges::find(devices, process_group_->rank(), &Cluster::Device::rank) -
                                     devices.begin());
  }

  Kept find(wire::Handle handle, const Type& type) {
    const std::scoped_lock lock(mutex_);
    const auto found = tensors_.find(handle);
    if (found == tensors_.end()) wire::refuse("a tensor is unknown");
    const at::Tensor& tensor = found->second.tensor;
    if (tensor.sizes() != type.shape || (tensor.scalar_type() != to_aten(type.dtype) && tensor.numel() > 0))
      wire::refuse("a tensor of " + to_text(type_of(tensor)) + " is taken for " + to_text(type));
    return found->second;
  }

  void keep(wire::Handle handle, Kept kept) {
    const std::scoped_lock lock(mutex_);
    tensors_[handle] = std::move(kept);
  }

  void obey(const wire::Describe& /*describe*/) {
    reply(wire::Description{own_->cluster(), DirectLinks::candidates(*own_, process_group_->device_transports),
                            own_->warnings()});
  }

  void obey(const wire::Connect& connect) {
    const auto links =
        std::make_shared<const DirectLinks>(own_, process_group_->rank(), connect, process_group_->device_transports);
    process_group_->use(links);
    reply(links->probe());
  }

  void obey(const wire::Measure& measure) {
    if (measure.peer < 0 || measure.peer >= process_group_->size() || measure.peer == process_group_->rank())
      wire::refuse("a link leads to no machine");
    const LinkSpeed speed = measure_link(*process_group_, measure.peer, measure.leads);
    if (measure.leads) reply(speed);
  }

  void obey(wire::Open& open) {
    wire::validate(open.cluster);
    plans_.clear();
    if (!open.direct) process_group_->use(nullptr);
    pool_ = std::make_shared<Hardware>(*own_, std::move(open.cluster), process_group_, nullptr);
    executor_ = std::make_shared<Executor>(pool_);
    process_group_->report([executor = executor_] { return executor->activity(); });
  }

  void obey(const wire::Define& define) {
    const int numbers = wire::validate(*define.plan, cluster());
    plans_[define.handle] = {std::make_shared<const Program>(*define.plan, cluster(), process_group_->rank()), numbers};
  }

  void obey(wire::RunRequest& request) {
    const auto defined = plans_.find(request.plan);
    if (defined == plans_.end()) wire::refuse("a plan is unknown");
    const std::shared_ptr<const Program>& program = defined->second.program;
    const Plan& plan = program->plan;
    wire::validate(request, plan, defined->second.numbers);
    adopt_global_flags(request.flags);

    const auto assignment = std::make_shared<RequestedRun>();
    for (const Part& part : plan.input_parts()) {
      const size_t index = assignment->inputs.size();
      const auto [handle, given] = request.inputs[index];
      Kept kept;
      if (handle != wire::kNoHandle) {
        kept = find(handle, plan.program.values[plan.program.inputs[index]]);
        if (kept.device != own_index(part.device)) wire::refuse("a tensor is on another device than its plan says");
      }
      assignment->inputs.push_back(std::move(kept.tensor));
      const std::scoped_lock lock(mutex_);
      if (given) tensors_.erase(handle);
    }
    std::vector<int> homes;
    for (const Part& part : plan.output_parts())
      homes.push_back(pool_->is_local(part.device) ? own_index(part.device) : 0);
    assignment->done = [self = shared_from_this(), homes = std::move(homes), first = request.first_output](
                           std::vector<at::Tensor> outputs, const wire::RunReply& result) {
      for (int i = 0; i < std::ssize(outputs); ++i) {
        if (outputs[i].defined()) self->keep(first + i, {std::move(outputs[i]), homes[i]});
      }
      self->reply(result, tags::kRunReply);
    };
    std::vector<Number> numbers = std::move(request.numbers);
    assignment->request = std::move(request);
    executor_->submit(program, {.inputs = {}, .outputs = {}, .numbers = std::move(numbers), .assignment = assignment});
  }

  static void check_tensor(const Type& type, int tag) {
    wire::validate(type);
    if (tag < tags::kTensors) wire::refuse("a tensor has the tag of another message");
  }

  void obey(const wire::Put& command) {
    check_tensor(command.type, command.tag);
    const int index = own_index(command.device);
    Device& device = own_->device(index);
    device.visit([&] {
      at::Tensor tensor = empty_of(command.type, c10::GetCPUAllocator());
      process_group_->wait(process_group_->receive(tensor, 0, command.tag));
      if (device.stream()) tensor = put(device, tensor);
      device.record_event().wait();
      keep(command.handle, {std::move(tensor), index});
    });
  }

  void obey(const wire::Fetch& command) {
    check_tensor(command.type, command.tag);
    auto [tensor, index] = find(command.handle, command.type);
    if (own_->device(index).stream()) {
      const Arrival copy = download(own_->device(index), tensor, own_->reading_stream(index));
      copy.done.wait();
      tensor = copy.tensor;
    }
    process_group_->wait(process_group_->send(in_order(tensor, command.type.order), 0, command.tag));
  }

  void obey(const wire::Stop& stop) {
    // Rank 0 may take the store with it as soon as it has the reply.
    process_group_->close();
    if (executor_) executor_->abandon();
    reply(stop);
    status_ = stop.status;
  }

  std::shared_ptr<ProcessGroup> process_group_;
  std::shared_ptr<Hardware> own_;
  std::shared_ptr<Hardware> pool_;
  std::shared_ptr<Executor> executor_;
  std::unordered_map<wire::Handle, Defined> plans_;
  std::optional<int> status_;
  /// The executor's workers add the outputs of runs.
  std::mutex mutex_;
  std::unordered_map<wire::Handle, Kept> tensors_;
};

}  // namespace

int serve(const std::shared_ptr<ProcessGroup>& process_group, const Config& config) {
  // On a thread of its own, which is left behind if a driver hangs.
  std::packaged_task<int()> task([process_group, config] {
    try {
      return std::make_shared<Server>(process_group)->run(config);
    } catch (const std::exception& error) {
      throw DeviceError(process_group->lose(error));
    }
  });
  std::future<int> status = task.get_future();
  std::thread(std::move(task)).detach();
  try {
    for (bool over = false; !over; process_group->check())
      host().wait([&] { over = status.wait_for(kWaitSlice) == std::future_status::ready; });
  } catch (const DeviceError&) {
    status.wait_for(kEnding);
    throw;
  }
  return status.get();
}

}  // namespace tutti

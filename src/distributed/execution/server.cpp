#include "distributed/execution/server.h"

#include <c10/core/CPUAllocator.h>

#include <future>
#include <map>
#include <unordered_map>

#include "distributed/execution/flags.h"
#include "distributed/execution/run_requests.h"
#include "distributed/transport/direct_links.h"
#include "distributed/transport/workers.h"
#include "distributed/wire/codec.h"
#include "distributed/wire/validate.h"
#include "runtime/data.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/waiting.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// How long the calling thread waits for the server's to notice that the group is lost.
constexpr std::chrono::seconds kEnding{1};

/// Runs are done by an executor like rank 0's, so that tensors can be fetched meanwhile.
class Server : public std::enable_shared_from_this<Server> {
 public:
  Server(std::shared_ptr<ProcessGroup> process_group, Config config)
      : process_group_(std::move(process_group)), config_(std::move(config)) {}

  int run() {
    open_own(config_);
    const PlainDispatch plain;
    while (!status_) {
      auto command = wire::decode<wire::Command>(process_group_->take(0, tags::kCommand));
      {
        const std::scoped_lock lock(mutex_);
        for (const wire::Handle handle : command.freed) {
          tensors_.erase(handle);
          plans_.erase(handle);
          times_.erase(handle);
        }
      }
      for (int device = 0; pool_ && device < pool_->size() && command.resets_peaks; ++device)
        pool_->device(device).reset_peak();
      std::visit([this](auto& body) { this->obey(body); }, command.body);
    }
    return *status_;
  }

 private:
  struct Kept {
    at::Tensor tensor;
    /// Of that pool, which may be an earlier one.
    int device = 0;
    std::shared_ptr<Hardware> pool{};
  };

  struct Defined {
    std::shared_ptr<const Program> program;
    int needed_numbers = 0;
    std::vector<Number> numbers{};
  };

  void open_own(const Config& config) {
    own_ = std::make_shared<Hardware>(config, [](const std::string&) {});
    own_config_ = config;
  }

  template <typename Message>
  void reply(const Message& message, int tag = tags::kReply) {
    process_group_->wait(process_group_->post(wire::encode(message), 0, tag));
  }

  const Cluster& cluster() const {
    if (!pool_) wire::refuse("a command has come before the pool");
    return pool_->cluster();
  }

  Kept find(wire::Handle handle, int part, const Type& type) {
    const std::scoped_lock lock(mutex_);
    const auto found = tensors_.find(handle);
    if (found == tensors_.end() || !found->second.contains(part)) wire::refuse("a tensor is unknown");
    const Kept& kept = found->second.at(part);
    if (kept.tensor.sizes() != type.shape ||
        (kept.tensor.scalar_type() != to_aten(type.dtype) && kept.tensor.numel() > 0))
      wire::refuse("a tensor of " + to_text(type_of(kept.tensor)) + " is taken for " + to_text(type));
    return kept;
  }

  void keep(wire::Handle handle, int part, Kept kept) {
    const std::scoped_lock lock(mutex_);
    tensors_[handle][part] = std::move(kept);
  }

  /// A setting that does not suit this machine leaves it as it was.
  void obey(const wire::Describe& describe) {
    std::vector<std::string> warnings;
    try {
      const Config wanted = completed(config_, describe.devices, describe.memory);
      if (!wanted.has_same_pool(own_config_)) open_own(wanted);
    } catch (const Error& error) {
      warnings.push_back("what was given to configure does not hold: " + message_of(error));
    }
    warnings.insert(warnings.end(), own_->warnings().begin(), own_->warnings().end());
    reply(wire::Description{own_->cluster(), DirectLinks::candidates(*own_, process_group_->device_transports),
                            warnings, dataset_identity()});
  }

  void obey(const wire::Connect& connect) { reply(process_group_->try_links(own_, connect)); }

  void obey(const wire::Measure& measure) {
    if (measure.peer < 0 || measure.peer >= process_group_->size() || measure.peer == process_group_->rank())
      wire::refuse("a link leads to no machine");
    const LinkSpeed speed = measure_link(*process_group_, measure.peer, measure.leads);
    if (measure.leads) reply(speed);
  }

  void obey(wire::Open& open) {
    wire::validate(open.cluster);
    plans_.clear();
    process_group_->use_links(open.direct);
    pool_ = std::make_shared<Hardware>(*own_, std::move(open.cluster), process_group_, nullptr);
    executor_ = std::make_shared<Executor>(pool_);
    process_group_->report([executor = executor_] { return executor->activity(); });
  }

  void obey(const wire::Define& define) {
    auto own = wire::decode<MachinePlan>(define.plan);
    const int numbers = wire::validate(own, cluster(), process_group_->rank());
    plans_[define.handle] = {std::make_shared<const Program>(std::move(own), cluster()), numbers};
  }

  std::vector<at::Tensor> take_inputs(const wire::RunRequest& request, const Program& program) {
    std::vector<at::Tensor> inputs;
    for (const auto [owner, part, device] : program.input_places) {
      const ValueId value = program.plan.program.inputs[inputs.size()];
      const wire::Handle handle = request.inputs[owner];
      Kept kept =
          handle != wire::kNoHandle ? find(handle, part, program.plan.program.values[value]) : Kept{{}, device, pool_};
      if (kept.device != device || kept.pool != pool_) wire::refuse("a tensor is on another device than its plan says");
      inputs.push_back(std::move(kept.tensor));
    }
    const std::scoped_lock lock(mutex_);
    for (size_t input = 0; input < request.inputs.size(); ++input) {
      if (request.given[input]) tensors_.erase(request.inputs[input]);
    }
    return inputs;
  }

  void obey(wire::RunRequest& request) {
    const auto found = plans_.find(request.plan);
    if (found == plans_.end()) wire::refuse("a plan is unknown");
    auto& [program, needed_numbers, numbers] = found->second;
    wire::validate(request, program->plan, static_cast<int>(numbers.size()), needed_numbers);
    adopt_global_flags(request.flags);
    for (const auto& [slot, value] : request.numbers)
      (slot < std::ssize(numbers) ? numbers[slot] : numbers.emplace_back()) = value;

    const auto assignment = std::make_shared<RequestedRun>();
    assignment->inputs = take_inputs(request, *program);
    assignment->done = [self = shared_from_this(), program = program, pool = pool_, plan = request.plan,
                        first = request.first_output](std::vector<at::Tensor> outputs, const wire::RunReply& result,
                                                      std::vector<float> times) {
      for (size_t i = 0; i < outputs.size(); ++i) {
        const auto [owner, part, device] = program->output_places[i];
        if (outputs[i].defined()) self->keep(first + owner, part, {std::move(outputs[i]), device, pool});
      }
      {
        const std::scoped_lock lock(self->mutex_);
        self->times_[plan] = std::move(times);
      }
      self->reply(result, tags::kRunReply);
    };
    assignment->request = std::move(request);
    executor_->submit(program, {.inputs = {}, .outputs = {}, .numbers = numbers, .assignment = assignment});
  }

  void obey(const wire::AskTimes& question) {
    std::unique_lock lock(mutex_);
    const std::vector<float> times = times_.contains(question.plan) ? times_.at(question.plan) : std::vector<float>();
    lock.unlock();
    reply(times);
  }

  /// What goes wrong in loading comes up again when the batch is needed.
  static void obey(const wire::Announce& batch) {
    try {
      prepare_rows(batch);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  static void check_tensor(const Type& type, int tag) {
    wire::validate(type);
    if (tag < tags::kTensors) wire::refuse("a tensor has the tag of another message");
  }

  void obey(const wire::Put& command) {
    check_tensor(command.type, command.tag);
    if (!wire::is_index(command.device, cluster().devices.size()) || !pool_->is_local(command.device))
      wire::refuse("a tensor is for another machine");
    Device& device = pool_->device(command.device);
    device.visit([&] {
      at::Tensor tensor = empty_of(command.type, c10::GetCPUAllocator());
      process_group_->wait(process_group_->receive(tensor, 0, command.tag));
      if (device.stream()) tensor = put(device, tensor);
      device.record_event().wait();
      keep(command.handle, command.part, {std::move(tensor), command.device, pool_});
    });
  }

  void obey(const wire::Fetch& command) {
    check_tensor(command.type, command.tag);
    auto [tensor, index, pool] = find(command.handle, command.part, command.type);
    if (pool->device(index).stream()) {
      const Arrival copy = download(pool->device(index), tensor, pool->reading_stream(index));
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
  /// As this process was started, and as its devices are open now.
  const Config config_;
  Config own_config_;
  std::shared_ptr<Hardware> own_;
  std::shared_ptr<Hardware> pool_;
  std::shared_ptr<Executor> executor_;
  std::unordered_map<wire::Handle, Defined> plans_;
  std::optional<int> status_;
  /// The executor's workers add the outputs of runs.
  std::mutex mutex_;
  /// Each by its parts.
  std::unordered_map<wire::Handle, std::map<int, Kept>> tensors_;
  std::unordered_map<wire::Handle, std::vector<float>> times_;
};

}  // namespace

int serve(const std::shared_ptr<ProcessGroup>& process_group, const Config& config) {
  // On a thread of its own, which is left behind if a driver hangs.
  std::packaged_task<int()> task([process_group, config] {
    try {
      return std::make_shared<Server>(process_group, config)->run();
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

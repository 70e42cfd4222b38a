// A value that lives on the pool between runs, or that a queued run will put there.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "devices/hardware.h"
#include "distributed/wire/messages.h"
#include "ir/sharding.h"
#include "runtime/exec/author.h"

namespace tutti {

/// A step has hundreds of outputs, whose shardings are the same in every step.
using ShardingRef = std::shared_ptr<const Sharding>;

using Events = c10::SmallVector<Event, 1>;

/// A value's tensors, each dense if its device has memory of its own. One remote handle stands for all that are on
/// other machines.
struct Parts {
  Sharding sharding = Sharding::whole(kHost);
  std::vector<at::Tensor> tensors{};
  /// Whose devices the sharding names. Null on the host.
  std::shared_ptr<Hardware> hardware{};
  /// When each tensor will have been computed, or empty if all have. Its device's own stream need not wait for that.
  Events computed{};
};

/// Waits for a copy from the named device to the host.
using WaitPolicy = c10::function_ref<void(const Event&, const std::string& device)>;

/// For workers, whom the watchdog watches.
inline void wait_forever(const Event& event, const std::string& /*device*/) { event.wait(); }

/// Any thread may call anything but `planned` and `replan`, which are for the one that launches. What reads its
/// contents needs it to be ready.
class DistributedBuffer {
 public:
  /// `pool` identifies the pool whose devices `planned` names.
  DistributedBuffer(std::shared_ptr<const Type> type, ShardingRef planned, uint64_t pool)
      : type_(std::move(type)), planned_(std::move(planned)), pool_(pool) {}
  DistributedBuffer(Type type, Sharding planned, uint64_t pool)
      : DistributedBuffer(std::make_shared<const Type>(std::move(type)),
                          std::make_shared<const Sharding>(std::move(planned)), pool) {}

  /// Of a dense tensor in the host's memory, which nothing else may hold.
  static std::shared_ptr<DistributedBuffer> on_host(const at::Tensor& tensor);

  /// The same for a batch, whose tensor is filled only if anything reads it here.
  static std::shared_ptr<DistributedBuffer> to_be_loaded(const at::Tensor& tensor, wire::Recipe recipe);
  /// Null unless it was made so.
  const wire::Recipe* recipe() const { return batch_ ? &batch_->recipe : nullptr; }

  const Type& type() const { return *type_; }

  /// Where plans for `pool` should expect it. A failure or a new pool may have left it elsewhere, which `parts` mends.
  const Sharding& planned(uint64_t pool) const;
  void replan(Sharding sharding, uint64_t pool);

  /// It has its tensors or its failure, though an accelerator may still be computing the tensors.
  bool ready() const { return ready_.load(std::memory_order_acquire); }

  /// Each of these makes it ready.
  void set(Parts parts);
  void fail(FailureRef failure);
  /// For a pool that computes nothing: it takes no memory, and reads as zeros on the host.
  void set_blank();
  bool is_blank() const { return is_blank_; }

  /// What its contents are still waiting for. `mark_computed` says that all of that has been passed, and is called once
  /// for `set` and once for each `relocate`.
  Events pending() const;
  void mark_computed();

  /// Null unless it was never computed.
  FailureRef failure() const;

  /// Before `set`: its contents are its storage's old ones, because of that failure.
  void make_stale(NoticeRef notice);
  /// Null unless it has been made stale, and nobody has heard why.
  NoticeRef staleness() const;

  /// Where it really is, or the host if that is on other devices than these.
  Sharding sharding_on(const Hardware& hardware) const;
  bool is_at(const Sharding& sharding, const Hardware& hardware) const;

  /// Frees its devices' memory, if they have any of their own.
  void move_to_host(WaitPolicy wait_policy);

  /// Its tensor that lies in `storage`, if any.
  at::Tensor part_in(const c10::Storage& storage) const;
  /// Puts `copy`, which is complete at `copied`, in the place of `part`. Returns false if it no longer has that.
  bool relocate(const at::Tensor& part, const at::Tensor& copy, const Event& copied);

  /// If its one tensor still lies in `storage`, on the host, it moves to ordinary memory.
  void leave(const c10::StorageImpl* storage);

  /// Its tensors in `sharding`, moved there by way of the host if need be. With `side_by_side`, shards in shared memory
  /// are also made to lie in one buffer, so that joining them costs nothing.
  std::vector<at::Tensor> parts(const Sharding& sharding, const std::shared_ptr<Hardware>& hardware, bool side_by_side);

  /// Its tensors, where they are. Throws if it has failed.
  Parts snapshot() const;

  /// Gives up its tensors, when it has been read for the last time.
  Parts release();

  /// The whole value on the host, dense and in its type's order. It may share the buffer's memory. Throws if it has
  /// failed.
  at::Tensor whole(WaitPolicy wait_policy);

  /// Some of its elements on the host, and the place in its memory of the first.
  struct Stretch {
    at::Tensor elements;
    int64_t begin = 0;
  };
  /// Like `whole`, but it need have only the elements from `begin` up to `end`, and reads only the shards with those.
  Stretch stretch(int64_t begin, int64_t end, WaitPolicy wait_policy);

 private:
  struct Batch {
    wire::Recipe recipe;
    std::mutex mutex{};
    /// Undefined once it has been filled.
    at::Tensor unfilled{};
  };

  void fill() const;

  std::unique_ptr<Batch> batch_;
  const std::shared_ptr<const Type> type_;
  ShardingRef planned_;
  uint64_t pool_;
  std::atomic<bool> ready_ = false;
  /// It has failed or been made stale. Most never are, and this saves asking under the lock.
  std::atomic<bool> is_troubled_ = false;
  std::atomic<bool> is_blank_ = false;
  mutable std::mutex mutex_;
  /// Until it is ready, its sharding has no shards.
  Parts parts_{.sharding = {{Placement{.shards = {}}, Placement{.shards = {}}}}};
  int relocations_ = 0;
  FailureRef failure_;
  NoticeRef staleness_;
};

}  // namespace tutti

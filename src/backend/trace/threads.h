// Where each of the user's threads is in its training loop, and which errors are for it. The context's lock guards it.
#pragma once

#include <memory>
#include <vector>

#include "runtime/exec/author.h"

namespace tutti {

struct ThreadState {
  const std::shared_ptr<Author> author = std::make_shared<Author>();
  /// What its ops belong to: `step` while it is in an optimizer's, and otherwise `section`.
  std::shared_ptr<Section> section = std::make_shared<Section>(author);
  std::shared_ptr<Section> step{};
  bool in_forward = false;

  /// Begins a new section, unless the present one is of this kind.
  void turn_to(SectionKind kind);

  /// It has recorded a backward pass since its last forward one, so an untracked write is an update.
  bool is_after_backward() const { return section->kind != SectionKind::kOrdinary; }
};

class Threads {
 public:
  /// The calling thread's. Autograd's own thread works for the one that recorded the last forward pass.
  ThreadState& own();
  void note_forward_pass(ThreadState& thread) { last_in_forward_ = &thread; }

  /// Has the calling thread count as ended, as it otherwise does once its `thread_local`s are destroyed.
  static void end_own();

  /// Whose news the calling thread is to hear: its own, or else that of a thread that has ended. Null if there is none.
  std::shared_ptr<Author> author_with_news();

  /// For the end of the process.
  FailureRef hear_anything();

 private:
  std::vector<std::unique_ptr<ThreadState>> states_;
  ThreadState* last_in_forward_ = nullptr;
};

}  // namespace tutti

#include "backend/trace/threads.h"

#include <utility>

#include "backend/trace/autograd_state.h"

namespace tutti {
namespace {

constinit thread_local ThreadState* own_state = nullptr;
/// The destructors of statics may still record after the main thread's `Farewell`.
constinit thread_local bool is_ending = false;

struct Farewell {
  std::shared_ptr<Author> author;

  ~Farewell() {
    is_ending = true;
    own_state = nullptr;
    author->has_ended = true;
  }
};

/// No op of it is pending or running, so it can get no more news.
bool is_forgettable(const ThreadState& thread) {
  return thread.author->has_ended && thread.author.use_count() == 2 && thread.section.use_count() == 1 &&
         !thread.author->has_news();
}

}  // namespace

void ThreadState::turn_to(SectionKind kind) {
  if (section->kind != kind) std::exchange(section, std::make_shared<Section>(author, kind))->is_open = false;
}

ThreadState& Threads::own() {
  if (own_state != nullptr) return *own_state;
  if (last_in_forward_ != nullptr && in_backward_pass()) return *last_in_forward_;
  std::erase_if(states_, [&](const auto& each) { return each.get() != last_in_forward_ && is_forgettable(*each); });
  own_state = states_.emplace_back(std::make_unique<ThreadState>()).get();
  if (!is_ending) thread_local const Farewell farewell{own_state->author};
  return *own_state;
}

void Threads::end_own() {
  if (own_state == nullptr) return;
  const std::shared_ptr<Author> author = std::exchange(own_state, nullptr)->author;
  author->has_ended = true;
}

std::shared_ptr<Author> Threads::author_with_news() {
  const ThreadState& thread = own();
  if (thread.author->has_news()) return thread.author;
  // Someone else's error must not end a step halfway.
  if (thread.step) return nullptr;
  for (const auto& other : states_) {
    if (other->author->has_ended && other->author->has_news()) return other->author;
  }
  return nullptr;
}

FailureRef Threads::hear_anything() {
  for (const auto& each : states_) {
    if (FailureRef failure = each->author->hear()) return failure;
  }
  return nullptr;
}

}  // namespace tutti

// The public functions, and those for language bindings.
#include "backend/hooks.h"
#include "backend/recorder.h"
#include "tutti/tutti.h"

namespace tutti {

c10::Device device() { return {c10::kPrivateUse1, 0}; }

void configure(const Settings& settings) { Recorder::get().configure(settings); }

void synchronize() { Recorder::get().synchronize(); }

Stats stats() { return Recorder::get().idle_pool()->executor().stats(); }

void reset_stats() { Recorder::get().idle_pool()->executor().reset_stats(); }

void optimizer_stepped() {
  // A forked child may well train on its CPU.
  if (!in_forked_child()) Recorder::get().flush("an optimizer has stepped");
}

void shut_down() { Recorder::shut_down(); }

bool in_bad_fork() { return in_forked_child(); }

}  // namespace tutti

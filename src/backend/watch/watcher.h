// The engine of `tutti::watch`. It uses only autograd's hooks and ordinary ops, so it works on any device.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "tutti/export.h"
#include "tutti/watch.h"

namespace tutti {

/// Lives as long as any of its parameters, whose hooks own it. Any thread may call it, but not with a lock that copying
/// a tensor needs, such as Python's GIL.
///
/// By itself it sees only backward passes, and takes a step to have ended when the next pass finds a parameter updated
/// or a gradient cleared. A language that knows more tells it so.
class TUTTI_API Watcher {
 public:
  /// For a warning that is due inside a backward pass, which may be on autograd's thread.
  using WarnInBackward = void (*)(const std::string& message);

  /// Takes the parameters over from any earlier watcher.
  static std::shared_ptr<Watcher> start(std::span<const NamedParameter> parameters, WarnInBackward warn);

  virtual ~Watcher() = default;

  /// The steps that have ended.
  virtual int steps() const = 0;

  /// Whether the verdict is still to come. After it, only a NaN is looked for.
  virtual bool judging() const = 0;

  /// Puts back the hooks that were lost: a tensor's first `register_hook` removes all others.
  virtual void attach() = 0;

  /// A layer has run, and a backward pass may follow. This is what places a NaN of the forward pass.
  virtual void layer_called(std::string_view layer, std::span<const at::Tensor> inputs,
                            std::span<const at::Tensor> outputs) = 0;

  /// Some optimizer has stepped. `held` are the positions of those of the parameters that it holds.
  virtual void optimizer_stepped(std::span<const size_t> held) = 0;

  /// The run has ended: warns of what is clear by now, and stops.
  virtual void finish() = 0;

  virtual void stop() = 0;
};

}  // namespace tutti

// tutti makes all the devices of a machine one PyTorch device:
//
//   model->to(tutti::device());
//
// Any thread may call any of these. They throw `tutti::Error` or a class derived from it.
#pragma once

#include <c10/core/Device.h>

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tutti/error.h"
#include "tutti/export.h"
#include "tutti/plan.h"
#include "tutti/settings.h"
#include "tutti/stats.h"
#include "tutti/watch.h"

namespace at {
class Tensor;
}  // namespace at

namespace tutti {
/// The device that stands for the whole pool. Once the library is loaded, `c10::Device("tutti")` names it too.
/// The pool starts when the first tensor is used.
TUTTI_API c10::Device device();

/// Changes the settings that are given, or none if one is invalid. Live tensors move to the new pool.
TUTTI_API void configure(const Settings& settings);

/// Pins a tensor to one device of the pool, or with no index lets it go anywhere again, and returns it. A tensor that
/// is not on tutti is copied there first. The ops that use it follow it, and transfers are inserted.
TUTTI_API at::Tensor place(const at::Tensor& tensor, std::optional<int> index);

/// The same for all parameters and buffers of a `torch::nn::Module`, given by its holder or a pointer.
template <typename Pointer>
  requires requires(Pointer module) { module->parameters(); }
Pointer place(Pointer module, std::optional<int> index) {
  module->to(device());
  for (const auto& tensors : {module->parameters(), module->buffers()}) {
    for (const auto& tensor : tensors) {
      if (tensor.defined()) place(tensor, index);
    }
  }
  return module;
}

/// Says how another library's op splits, with a word for each dimension of its tensor arguments and of its results:
///
///   tutti::register_rule("mylib::rms_norm", "... d!, d -> ... d");
///
/// Dimensions with one word are split together, and `...` stands for leading ones. A word is never split if it is
/// marked `!`, or if some result lacks it, unless `+` says that such results are sums over it. A later rule replaces an
/// earlier one.
TUTTI_API void register_rule(const std::string& op, const std::string& rule);

/// The plan of the last training step, as text. Waits for what has been launched.
TUTTI_API std::string explain();

/// Writes one self-contained HTML page: the last training step's plan, timeline, memory and traffic, and what has held
/// the run back since the stats were reset. Waits for what has been launched. Parameters without a name are shown by
/// their shapes.
TUTTI_API void report(const std::filesystem::path& path, std::span<const NamedParameter> names = {});

/// The same page as text.
TUTTI_API std::string report_html(std::span<const NamedParameter> names = {});

/// Writes the last training step in Chrome's JSON format, which Perfetto opens. Waits likewise.
TUTTI_API void trace(const std::filesystem::path& path, std::span<const NamedParameter> names = {});

/// The same, with the names that a `torch::nn::Module`, given by its holder or a pointer, has for its parameters.
template <typename Pointer>
  requires requires(Pointer module) { module->named_parameters(); }
void report(const std::filesystem::path& path, const Pointer& module) {
  report(path, detail::borrow_names(module->named_parameters()));
}

template <typename Pointer>
  requires requires(Pointer module) { module->named_parameters(); }
void trace(const std::filesystem::path& path, const Pointer& module) {
  trace(path, detail::borrow_names(module->named_parameters()));
}

/// Runs what is pending, waits for it, and throws any deferred error.
TUTTI_API void synchronize();

/// Waits for what has been launched and returns its counts. Ops that are only recorded stay pending.
TUTTI_API Stats stats();

/// Waits for what has been launched and starts the counts again.
TUTTI_API void reset_stats();

}  // namespace tutti

#include "runtime/generated/modules.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "codegen/source.h"
#include "devices/message.h"
#include "observe/long_wait.h"
#include "runtime/host.h"
#include "tutti/error.h"

namespace tutti {
namespace {

struct Loaded {
  std::mutex mutex;
  bool is_tried = false;
  bool is_checked = false;
  bool has_failed = false;
  KernelCompiler::Module module;
};

Loaded& entry_for(const Device& device, const std::string& source) {
  // Never destroyed: workers may still be running when statics are.
  static auto* const mutex = new std::mutex;
  static auto* const entries = new std::map<std::pair<std::string, std::string>, Loaded>;
  const std::scoped_lock lock(*mutex);
  return (*entries)[{device.name(), source}];
}

void reject(Loaded& loaded, const std::string& name, const Device& device, const std::string& why) {
  static std::atomic<bool> has_warned = false;
  loaded.has_failed = true;
  if (has_warned.exchange(true)) return;
  warn_later("the generated kernel " + name + " cannot be used on " + device.name() + ", because " + why +
             ". ATen's ops take the place of every kernel that fails so, which is correct but slower. "
             "TUTTI_KERNELS=stock turns generated kernels off.");
}

}  // namespace

const KernelCompiler::Module* module_for(const Device& device, Kernels kernels, const std::string& op, const Loop& loop,
                                         const codegen::Variant& variant) {
  const std::string name = codegen::kernel_name(loop, op);
  const std::string source = codegen::source_of(name, loop, variant, codegen::RowLayout(loop, variant));
  Loaded& loaded = entry_for(device, source);
  const std::scoped_lock lock(loaded.mutex);
  std::optional<LongWait> shown;
  if (!std::exchange(loaded.is_tried, true)) {
    shown.emplace("compiling kernels");
    try {
      loaded.module = device.compiler()->load(name, source, device.place());
    } catch (const std::exception& error) {
      reject(loaded, name, device, message_of(error));
    }
  }
  if (!loaded.has_failed && !loaded.is_checked && kernels != Kernels::kUnchecked) {
    if (!agrees_with_aten(device, loaded.module, loop, variant))
      reject(loaded, name, device, "it gave other values than ATen");
    loaded.is_checked = true;
  }
  return loaded.has_failed ? nullptr : &loaded.module;
}

std::vector<uintptr_t> addresses_of(std::span<const at::Tensor> tensors) {
  std::vector<uintptr_t> addresses;
  addresses.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) addresses.push_back(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()));
  return addresses;
}

void launch_table(const KernelCompiler::Module& module, const codegen::Table& table, bool finishes,
                  std::span<const std::byte> argument, const Device& device, std::span<const at::Tensor> reads,
                  std::span<const at::Tensor> writes) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.place().type()).getStream(device.place());
  if (!finishes) module({false, table.blocks, table.threads, table.lanes, argument, reads, writes, stream});
  if (finishes && table.finishing_blocks > 0)
    module({true, table.finishing_blocks, codegen::kFinishingThreads, codegen::kFinishingLanes, argument, reads, writes,
            stream});
}

}  // namespace tutti

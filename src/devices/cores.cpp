#include "devices/cores.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/thread_name.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "devices/core_policy.h"
#include "devices/cpu_limits.h"

#ifdef _OPENMP
#include <omp.h>
#else
// Clang builds without -fopenmp against a PyTorch that uses GCC's runtime, and then may have no header for it.
extern "C" {
void omp_set_num_threads(int threads);
int omp_get_proc_bind();
int omp_get_num_places();
int omp_get_place_num_procs(int place);
void omp_get_place_proc_ids(int place, int* ids);
}
#endif

// Weak, because PyTorch may be built on another BLAS, and ships no header for MKL.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak, gnu::visibility("default")]] int MKL_Set_Num_Threads_Local(int threads);

namespace tutti {
namespace {

/// One `cpu_set_t` holds 1,024 CPUs, and Linux allows 8,192.
using CpuMask = std::array<cpu_set_t, 8>;

/// Under `OMP_PROC_BIND`, OpenMP narrows the main thread's mask to one place. Its places still cover the original.
std::vector<int> cpus_of_openmp_places() {
  std::set<int> cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    cpus.insert(ids.begin(), ids.end());
  }
  return {cpus.begin(), cpus.end()};
}

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
  if (omp_get_proc_bind() != 0) cpus = cpus_of_openmp_places();
  if (!cpus.empty()) return cpus;

  CpuMask mask{};
  if (sched_getaffinity(getpid(), sizeof(mask), mask.data()) != 0) {
    cpus.resize(std::max(1U, std::thread::hardware_concurrency()));
    std::iota(cpus.begin(), cpus.end(), 0);
    return cpus;
  }
  for (int cpu = 0; cpu < CPU_SETSIZE * std::ssize(mask); ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

CpuMask mask_of(const std::vector<int>& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask.data());
  return mask;
}

/// A sandbox may refuse, which costs only speed.
void pin_thread(const CpuMask& mask) { sched_setaffinity(0, sizeof(mask), mask.data()); }

/// Pins each member of the calling thread's team: OpenMP may place them itself, whatever mask they inherit.
void pin_team(const std::vector<int>& cpus) {
  at::parallel_for(0, at::get_num_threads(), 1, [mask = mask_of(cpus)](int64_t, int64_t) { pin_thread(mask); });
}

/// MKL prefers MKL_NUM_THREADS and torch.set_num_threads to OpenMP's count. Returns the thread's earlier setting.
int set_blas_threads(int threads) {
  return MKL_Set_Num_Threads_Local != nullptr ? MKL_Set_Num_Threads_Local(threads) : 0;
}

}  // namespace

std::vector<CoreGroup> core_groups(int devices) { return divide_cores(read_cpu_limits("/", allowed_cpus()), devices); }

ThreadScope::ThreadScope(int threads) : threads_(at::get_num_threads()), blas_threads_(set_blas_threads(threads)) {
  omp_set_num_threads(threads);
}

ThreadScope::~ThreadScope() {
  omp_set_num_threads(threads_);
  set_blas_threads(blas_threads_);
}

void on_all_cores(c10::function_ref<void()> work) {
  static const int cores = core_groups(1).front().threads;
  CpuMask own{};
  if (sched_getaffinity(0, sizeof(own), own.data()) != 0) return work();
  // The threads that its team gains inherit this.
  pin_thread(mask_of(allowed_cpus()));
  const auto restore = c10::make_scope_exit([&] { pin_thread(own); });
  const ThreadScope threads(cores);
  work();
}

// GNU's runtime stops spinning once its teams have more threads than there are CPUs. Its setting for that is read
// before tutti is loaded. So a thread starts one such team, and sleeps with it for good.
void stop_openmp_from_spinning() {
  static std::once_flag once;
  std::call_once(once, [] {
    std::promise<void> started;
    const std::future<void> future = started.get_future();
    std::thread([started = std::move(started)]() mutable {
      c10::setThreadName("openmp asleep");
      adopt_cores({.cpus = {}, .threads = static_cast<int>(allowed_cpus().size()) + 1});
      started.set_value();
      while (true) pause();
    }).detach();
    future.wait();
  });
}

void adopt_cores(const CoreGroup& group) {
  // ATen gives a thread the process-wide count at its first parallel op, which would undo ours, so get that over with.
  // It remembers doing so in an inline function, of which LibTorch and this library each have a copy.
  at::get_num_threads();
  at::internal::lazy_init_num_threads();

  omp_set_num_threads(group.threads);
  set_blas_threads(group.threads);
  // Without cores of its own, it must still not inherit the single place of a main thread that OpenMP has bound.
  pin_team(group.cpus.empty() ? allowed_cpus() : group.cpus);
}

}  // namespace tutti

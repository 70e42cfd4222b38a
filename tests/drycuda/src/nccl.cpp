// NCCL between the processes of one machine, each of whose ranks has a file that its peers append to.
//
// A launch tells each peer what it sends and expects, and waits until they have all done the same. So ends that
// disagree about the order hang, and that is refused after a while. Ends that disagree about a size or a collective are
// refused at once.
#include <fcntl.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <thread>
#include <utility>

#include "dry.h"

namespace {

enum Fault : int { kNoFault, kSilentLink, kAsyncError, kStuckStart };
enum class Call : int32_t { kSendOrReceive, kAllGather };

/// What one end says of a copy. A sender's bytes follow.
struct Notice {
  int32_t from;
  Call call;
  int32_t sends;
  uint64_t size;
  uint64_t length;
};

std::atomic<int> fault = static_cast<int>(dry::setting("DRYCUDA_NCCL_FAULT", kNoFault));

}  // namespace

struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::filesystem::path folder;
  int rank = 0;
  int size = 0;
  int device = dry::current_device();
  int inbox = -1;
  off_t read = 0;
  std::atomic<bool> is_ready = false;
  std::atomic<bool> is_aborted = false;
  /// By peer, and by whether that sends.
  std::map<std::pair<int, bool>, std::deque<std::pair<Notice, std::string>>> heard{};

  std::filesystem::path inbox_of(int peer) const { return folder / std::to_string(peer); }
};

namespace dry {
namespace {

struct Copy {
  ncclComm* comm;
  Call call;
  bool sends;
  int peer;
  char* address;
  size_t size;
  cudaStream_t stream;
};

struct Exchanges {
  uint64_t launched = 0;
  /// The first that does not end, and its communicator.
  uint64_t stuck = UINT64_MAX;
  const ncclComm* culprit = nullptr;
  /// When a network card gives up on it, which is after the host has queued all that it can.
  std::chrono::steady_clock::time_point fails_at{};
};
std::array<Exchanges, kMostGpus> exchanges;

thread_local int open_groups = 0;
thread_local std::vector<Copy> grouped;

ncclResult_t refuse_nccl(const std::string& why) {
  const Lock lock;
  refuse(cudaSuccess, "NCCL", why);
  return ncclInvalidUsage;
}

bool tell(const Copy& copy) {
  std::string bytes;
  if (const Lock lock; copy.sends && copy.size > 0 && !read_memory(copy.address, copy.size, bytes)) return false;
  const Notice notice{copy.comm->rank, copy.call, copy.sends ? 1 : 0, copy.size, bytes.size()};
  bytes.insert(0, reinterpret_cast<const char*>(&notice), sizeof(notice));
  const int file = open(copy.comm->inbox_of(copy.peer).c_str(), O_WRONLY | O_APPEND);
  const bool is_told = write(file, bytes.data(), bytes.size()) == std::ssize(bytes);
  close(file);
  return is_told;
}

/// False if no whole notice has come.
bool listen(ncclComm& comm) {
  Notice notice{};
  const off_t body = comm.read + static_cast<off_t>(sizeof(notice));
  if (pread(comm.inbox, &notice, sizeof(notice), comm.read) != sizeof(notice)) return false;
  const off_t end = body + static_cast<off_t>(notice.length);
  if (lseek(comm.inbox, 0, SEEK_END) < end) return false;
  std::string bytes(notice.length, '\0');
  if (pread(comm.inbox, bytes.data(), bytes.size(), body) != std::ssize(bytes)) return false;
  if (notice.length > 0) fallocate(comm.inbox, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, end);
  comm.read = end;
  comm.heard[{notice.from, notice.sends != 0}].emplace_back(notice, std::move(bytes));
  return true;
}

ncclResult_t complete(const Copy& copy) {
  using std::chrono::steady_clock;
  static const std::chrono::seconds patience(setting("DRYCUDA_NCCL_SECONDS", 300));
  ncclComm& comm = *copy.comm;
  auto& heard = comm.heard[{copy.peer, !copy.sends}];
  const std::string ends = "ranks " + std::to_string(comm.rank) + " and " + std::to_string(copy.peer);
  for (const auto start = steady_clock::now(); heard.empty();) {
    if (listen(comm)) continue;
    if (comm.is_aborted) return ncclRemoteError;
    const auto waited = steady_clock::now() - start;
    if (waited > patience) return refuse_nccl(ends + " disagree about the order of their copies");
    std::this_thread::sleep_for(std::chrono::microseconds(200) +
                                std::min<steady_clock::duration>(waited / 4, std::chrono::milliseconds(50)));
  }
  const auto [notice, bytes] = std::move(heard.front());
  heard.pop_front();
  if (notice.call != copy.call) return refuse_nccl(ends + " disagree about a collective");
  if (notice.size != copy.size) return refuse_nccl(ends + " disagree about a size");
  const Lock lock;
  return copy.sends || copy.size == 0 || write_memory(copy.address, copy.size, bytes)
             ? ncclSuccess
             : refuse_nccl("a copy overruns its allocation");
}

/// Counts one kernel. Returns why it is not allowed, or nothing.
std::string start_kernel(const std::vector<Copy>& copies) {
  const Lock lock;
  const ncclComm& comm = *copies.front().comm;
  Stream& stream = stream_of(copies.front().stream);
  uint64_t bytes = 0;
  for (const Copy& copy : copies) {
    if (copy.comm != &comm || copy.stream != copies.front().stream)
      return "a group has several communicators or streams";
    if (copy.peer < 0 || copy.peer >= comm.size) return "there is no such peer";
    if (copy.size > 0 && owner_of(copy.address) != comm.device) return "a buffer is not on the communicator's device";
    bytes += copy.sends && copy.peer != comm.rank ? copy.size : 0;
  }
  if (!comm.is_ready) return "a communicator is used before it is ready";
  if (stream.device != comm.device) return "a stream is not of the communicator's device";
  Exchanges& own = exchanges[comm.device];
  if (stream.exchanges < own.launched) return "two kernels of one device are in no order";
  stream.exchanges = ++own.launched;
  enqueue(stream, {"nccl", copies.front().call == Call::kAllGather ? "all-gather" : "send and receive", bytes});
  if (fault != kNoFault && own.culprit == nullptr)
    own = {own.launched, own.launched, &comm, std::chrono::steady_clock::now() + std::chrono::seconds(1)};
  return "";
}

ncclResult_t launch_group() {
  if (open_groups > 0 || grouped.empty()) return ncclSuccess;
  const std::vector<Copy> copies = std::exchange(grouped, {});
  if (copies.front().comm->is_aborted) return ncclInvalidUsage;
  if (const std::string flaw = start_kernel(copies); !flaw.empty()) return refuse_nccl(flaw);
  if (fault != kNoFault) return ncclInProgress;
  if (!std::ranges::all_of(copies, tell)) return refuse_nccl("a copy overruns its allocation");
  for (const Copy& copy : copies) {
    if (const ncclResult_t result = complete(copy); result != ncclSuccess) return result;
  }
  return ncclInProgress;
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  constexpr std::array<size_t, 12> kItemBytes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kItemBytes.at(type);
}

}  // namespace

bool is_held_up(int device, uint64_t count) {
  const Exchanges& own = exchanges[device];
  return count >= own.stuck && !own.culprit->is_aborted;
}

}  // namespace dry

using namespace dry;

/// As `DRYCUDA_NCCL_FAULT`, from now on.
extern "C" void drycuda_break_nccl(int kind) { fault = kind; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::string folder = std::filesystem::temp_directory_path() / "nccl-XXXXXX";
  if (folder.size() >= sizeof(id->internal) || mkdtemp(folder.data()) == nullptr) return ncclSystemError;
  *id = {};
  folder.copy(id->internal, folder.size());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* /*comm*/, int /*size*/, ncclUniqueId /*id*/, int /*rank*/) {
  return refuse_nccl("a blocking communicator cannot be aborted safely");
}

/// It takes device memory, as the real one does.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  constexpr size_t kBufferBytes = size_t{128} << 20;
  if (config == nullptr || config->blocking != 0) return ncclCommInitRank(comm, size, id, rank);
  void* buffers = nullptr;
  if (cudaMalloc(&buffers, kBufferBytes) != cudaSuccess) return ncclUnhandledCudaError;
  *comm = new ncclComm{id.internal, rank, size};
  (*comm)->inbox = open((*comm)->inbox_of(rank).c_str(), O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  const Lock lock;
  count(stream_of(nullptr), {"communicator", "start"});
  return (*comm)->inbox < 0 ? refuse_nccl("two devices have one rank") : ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  if (!comm->is_ready && fault != kStuckStart)
    comm->is_ready = std::distance(std::filesystem::directory_iterator(comm->folder), {}) == comm->size;
  const Lock lock;
  const Exchanges& own = exchanges[comm->device];
  const bool has_failed =
      fault == kAsyncError && own.culprit == comm && std::chrono::steady_clock::now() > own.fails_at;
  *error = has_failed ? ncclSystemError : comm->is_ready || comm->is_aborted ? ncclSuccess : ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "drycuda has broken the link"; }

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++open_groups;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (open_groups == 0) return refuse_nccl("no group is open");
  --open_groups;
  return launch_group();
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  grouped.push_back({comm, Call::kSendOrReceive, true, peer, static_cast<char*>(const_cast<void*>(buffer)),
                     bytes_of(count, type), stream});
  return launch_group();
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  grouped.push_back(
      {comm, Call::kSendOrReceive, false, peer, static_cast<char*>(buffer), bytes_of(count, type), stream});
  return launch_group();
}

ncclResult_t ncclAllGather(const void* own, void* all, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t size = bytes_of(count, type);
  for (int peer = 0; peer < comm->size; ++peer) {
    grouped.push_back({comm, Call::kAllGather, true, peer, static_cast<char*>(const_cast<void*>(own)), size, stream});
    grouped.push_back({comm, Call::kAllGather, false, peer, static_cast<char*>(all) + peer * size, size, stream});
  }
  return launch_group();
}

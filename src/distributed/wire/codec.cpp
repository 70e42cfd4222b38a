// Integers are varints, lists begin with their length and variants with their index, and a struct is its fields.
#include "distributed/wire/codec.h"

#include <cstring>
#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>

#include "ir/collective.h"
#include "ir/loop.h"
#include "tutti/error.h"

namespace tutti::wire {
namespace {

/// A message may grow this many times as it is decoded. A plan grows about ten times.
constexpr size_t kMostGrowth = 64;

// How many fields each struct has. One that gains a field no longer compiles until its line here is changed.
// clang-format off
template <typename T> constexpr int kFields = -1;
template <> constexpr int kFields<Operand> = 1;
template <> constexpr int kFields<Slot> = 3;
template <> constexpr int kFields<Term> = 2;
template <> constexpr int kFields<Formula> = 3;
template <> constexpr int kFields<Fusion> = 2;
template <> constexpr int kFields<Arg> = 2;
template <> constexpr int kFields<Origin> = 4;
template <> constexpr int kFields<Node> = 8;
template <> constexpr int kFields<Chain::Link> = 2;
template <> constexpr int kFields<Chain> = 5;
template <> constexpr int kFields<Access> = 2;
template <> constexpr int kFields<TypedTerm> = 6;
template <> constexpr int kFields<Store> = 3;
template <> constexpr int kFields<Loop> = 4;
template <> constexpr int kFields<LoopTable> = 1;
template <> constexpr int kFields<Graph> = 4;
template <> constexpr int kFields<ShardDim> = 4;
template <> constexpr int kFields<Shard> = 3;
template <> constexpr int kFields<Placement> = 4;
template <> constexpr int kFields<Pulls::Copy> = 7;
template <> constexpr int kFields<Pulls> = 3;
template <> constexpr int kFields<BucketLayout::Slice> = 4;
template <> constexpr int kFields<BucketLayout::Run> = 3;
template <> constexpr int kFields<BucketLayout> = 1;
template <> constexpr int kFields<Step::Wait> = 2;
template <> constexpr int kFields<Step::Reuse> = 2;
template <> constexpr int kFields<Step> = 7;
template <> constexpr int kFields<Speeds> = 10;
template <> constexpr int kFields<LinkSpeed> = 5;
template <> constexpr int kFields<Cluster::Device> = 6;
template <> constexpr int kFields<Routes::Message> = 5;
template <> constexpr int kFields<Routes::Leg> = 8;
template <> constexpr int kFields<Routes::Release> = 2;
template <> constexpr int kFields<Routes::Consensus> = 3;
template <> constexpr int kFields<Routes> = 4;
template <> constexpr int kFields<MachinePlan> = 4;
template <> constexpr int kFields<Describe> = 2;
template <> constexpr int kFields<Recipe> = 3;
template <> constexpr int kFields<AskTimes> = 1;
template <> constexpr int kFields<Announce> = 1;
template <> constexpr int kFields<Measure> = 2;
template <> constexpr int kFields<Open> = 2;
template <> constexpr int kFields<Description> = 4;
template <> constexpr int kFields<Connect::Member> = 2;
template <> constexpr int kFields<Connect> = 4;
template <> constexpr int kFields<Probe> = 4;
template <> constexpr int kFields<Define> = 2;
template <> constexpr int kFields<RunRequest::NewNumber> = 2;
template <> constexpr int kFields<RunRequest::Load> = 2;
template <> constexpr int kFields<RunRequest> = 10;
template <> constexpr int kFields<Put> = 5;
template <> constexpr int kFields<Fetch> = 4;
template <> constexpr int kFields<Stop> = 1;
template <> constexpr int kFields<Command> = 3;
template <> constexpr int kFields<RunReply::Failure> = 3;
template <> constexpr int kFields<RunReply::Device> = 4;
template <> constexpr int kFields<RunReply> = 6;
template <> constexpr int kFields<Heartbeat> = 4;

/// References to the fields that cross.
template <typename T>
auto fields_of(T& x) {
  using Plain = std::remove_const_t<T>;
  constexpr int kCount = kFields<Plain>;
  if constexpr (std::is_same_v<Plain, Plan>) {
    return std::tie(x.program, x.input_shardings, x.output_shardings, x.steps, x.device_nodes, x.unawaited, x.host_nodes,
                    x.config.memory.level);
  }
  // Several machines offload nothing.
  else if constexpr (std::is_same_v<Plain, Type>) { auto& [a, b, c, d, offloaded] = x; return std::tie(a, b, c, d); }
  else if constexpr (std::is_same_v<Plain, Sharding>) { auto& [a, offloaded] = x; return std::tie(a); }
  else if constexpr (std::is_same_v<Plain, Cluster>) { auto& [a, b, c, host_memory] = x; return std::tie(a, b, c); }
  else if constexpr (std::is_empty_v<Plain>) { return std::tie(); }
  else if constexpr (kCount == 1) { auto& [a] = x; return std::tie(a); }
  else if constexpr (kCount == 2) { auto& [a, b] = x; return std::tie(a, b); }
  else if constexpr (kCount == 3) { auto& [a, b, c] = x; return std::tie(a, b, c); }
  else if constexpr (kCount == 4) { auto& [a, b, c, d] = x; return std::tie(a, b, c, d); }
  else if constexpr (kCount == 5) { auto& [a, b, c, d, e] = x; return std::tie(a, b, c, d, e); }
  else if constexpr (kCount == 6) { auto& [a, b, c, d, e, f] = x; return std::tie(a, b, c, d, e, f); }
  else if constexpr (kCount == 7) { auto& [a, b, c, d, e, f, g] = x; return std::tie(a, b, c, d, e, f, g); }
  else if constexpr (kCount == 10) { auto& [a, b, c, d, e, f, g, h, i, j] = x; return std::tie(a, b, c, d, e, f, g, h, i, j); }
  else { auto& [a, b, c, d, e, f, g, h] = x; return std::tie(a, b, c, d, e, f, g, h); }
}

template <typename T, template <typename...> typename Kind> constexpr bool kIs = false;
template <template <typename...> typename Kind, typename... Ts> constexpr bool kIs<Kind<Ts...>, Kind> = true;
// clang-format on

template <typename T>
concept Raw = std::is_floating_point_v<T> || kIs<T, std::complex> || std::is_same_v<T, uint64_t>;

template <typename T>
concept Array = requires(T list) { list.fill({}); };

class Writer {
 public:
  template <typename T>
  void put(const T& value) {
    if constexpr (Raw<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      put_integer(static_cast<int64_t>(value));
    } else if constexpr (std::is_same_v<T, Op>) {
      put(value.name());
    } else if constexpr (std::is_same_v<T, std::string>) {
      put_integer(std::ssize(value));
      bytes += value;
    } else if constexpr (kIs<T, std::vector> || Array<T>) {
      if constexpr (!Array<T>) put_integer(std::ssize(value));
      for (const typename T::value_type& element : value) put(element);
    } else if constexpr (kIs<T, std::variant>) {
      put_integer(static_cast<int64_t>(value.index()));
      std::visit([this](const auto& held) { this->put(held); }, value);
    } else if constexpr (kIs<T, std::optional>) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (kIs<T, std::shared_ptr>) {
      put(*value);
    } else {
      std::apply([this](const auto&... field) { (this->put(field), ...); }, fields_of(value));
    }
  }

  std::string bytes;

 private:
  void put_integer(int64_t value) {
    uint64_t rest = (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
    for (; rest >= 0x80; rest >>= 7) bytes += static_cast<char>(rest | 0x80);
    bytes += static_cast<char>(rest);
  }
};

void expect(bool holds, const char* fault) {
  if (!holds) throw Error(std::string("a message from another machine is malformed: ") + fault + ".");
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes), room_(kMostGrowth * bytes.size()) {}

  template <typename T>
  void get(T& value) {
    if constexpr (Raw<T>) {
      std::memcpy(static_cast<void*>(&value), take(sizeof(T)).data(), sizeof(T));
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(next<std::underlying_type_t<T>>());
    } else if constexpr (std::is_integral_v<T>) {
      value = static_cast<T>(integer(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
    } else if constexpr (std::is_same_v<T, Op>) {
      value = next<std::string>();
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = take(length(1));
    } else if constexpr (Array<T>) {
      for (auto& element : value) get(element);
    } else if constexpr (std::is_same_v<T, std::vector<bool>>) {
      value.resize(length(1));
      for (auto&& flag : value) flag = next<bool>();
    } else if constexpr (kIs<T, std::vector>) {
      value.resize(length(sizeof(typename T::value_type)));
      for (auto& element : value) get(element);
    } else if constexpr (kIs<T, std::variant>) {
      get_alternative(value, integer(0, std::variant_size_v<T> - 1));
    } else if constexpr (kIs<T, std::optional>) {
      if (next<bool>()) value = next<typename T::value_type>();
    } else if constexpr (kIs<T, std::shared_ptr>) {
      // Pointers are the only way to recur: a plan has chains, whose links have none.
      expect(++depth_ <= 1, "it is nested too deeply");
      using Held = std::remove_const_t<typename T::element_type>;
      value = std::make_shared<Held>(next<Held>());
      --depth_;
    } else {
      std::apply([this](auto&... field) { (this->get(field), ...); }, fields_of(value));
    }
  }

  template <typename T>
  T next() {
    T value{};
    get(value);
    return value;
  }

  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view take(size_t count) {
    expect(count <= rest_.size(), "it ends too soon");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  int64_t integer(int64_t least, int64_t most) {
    uint64_t bits = 0;
    for (int shift = 0, more = 1; more != 0; shift += 7) {
      expect(shift < 64, "a number is too long");
      const auto byte = static_cast<uint8_t>(take(1).front());
      bits |= uint64_t{byte & 0x7FU} << shift;
      more = byte >> 7;
    }
    const auto value = static_cast<int64_t>((bits >> 1) ^ (0 - (bits & 1)));
    expect(value >= least && value <= most, "a number or a length is out of range");
    return value;
  }

  /// Of a list, each of whose elements takes at least one byte here and `each` in memory.
  size_t length(size_t each) {
    const auto count = static_cast<size_t>(integer(0, std::ssize(rest_)));
    expect(count * each <= room_, "it would take too much memory");
    room_ -= count * each;
    return count;
  }

  template <size_t Index = 0, typename Variant>
  void get_alternative(Variant& value, int64_t index) {
    if constexpr (Index < std::variant_size_v<Variant>) {
      if (index != Index) return get_alternative<Index + 1>(value, index);
      value.template emplace<Index>(next<std::variant_alternative_t<Index, Variant>>());
    }
  }

  std::string_view rest_;
  size_t room_;
  int depth_ = 0;
};

}  // namespace

template <typename Message>
std::string encode(const Message& message) {
  Writer writer;
  writer.put(message);
  if (writer.bytes.size() > kMostBytes) {
    throw Error("a plan of " + bytes_text(std::ssize(writer.bytes)) +
                " is too large to send to another machine. Call tutti.synchronize() within the step.");
  }
  return std::move(writer.bytes);
}

template <typename Message>
Message decode(std::string_view bytes) {
  expect(bytes.size() <= kMostBytes, "it is too long");
  Reader reader(bytes);
  auto message = reader.next<Message>();
  expect(reader.at_end(), "it goes on past its end");
  return message;
}

template std::string encode(const Command&);
template std::string encode(const RunReply&);
template std::string encode(const Heartbeat&);
template std::string encode(const Stop&);
template std::string encode(const Description&);
template std::string encode(const Probe&);
template std::string encode(const LinkSpeed&);
template std::string encode(const MachinePlan&);
template std::string encode(const std::vector<float>&);
template std::string encode(const Plan&);
template std::string encode(const Graph&);
template std::string encode(const ArgValue&);
template std::string encode(const std::vector<int>&);
template Command decode(std::string_view);
template MachinePlan decode(std::string_view);
template std::vector<float> decode(std::string_view);
template RunReply decode(std::string_view);
template Heartbeat decode(std::string_view);
template Stop decode(std::string_view);
template Description decode(std::string_view);
template Probe decode(std::string_view);
template LinkSpeed decode(std::string_view);

}  // namespace tutti::wire

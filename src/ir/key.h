// Cache keys, and a bounded cache.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/graph.h"
#include "ir/sharding.h"

namespace tutti {

/// A sequence of words. Keys are compared whole, so a collision of hashes cannot select a wrong entry.
class Key {
 public:
  void add(int64_t word) {
    words_.push_back(word);
    hash_ = (std::rotl(hash_, 23) ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15ULL;
  }
  void add_double(double number) { add(std::bit_cast<int64_t>(number)); }
  void add_list(std::span<const int64_t> words);
  void add_text(std::string_view text);
  void add_type(const Type& type);
  void add_sharding(const Sharding& sharding);
  void reserve(size_t words) { words_.reserve(words); }

  /// Keeps its memory, so that a key on a hot path allocates nothing.
  void clear() {
    words_.clear();
    hash_ = 0;
  }

  bool operator==(const Key&) const = default;

  struct Hash {
    size_t operator()(const Key& key) const { return key.hash_; }
  };

 private:
  uint64_t hash_ = 0;
  std::vector<int64_t> words_;
};

/// The ops and edges of a graph and which dimensions of its values could be split, without sizes or other arguments.
Key structure_of(const Graph& graph);

/// Forgets the entries used longest ago once their weights add up to more than its capacity. Not thread-safe.
template <typename T>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  /// Valid until the next `insert`.
  const T* find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second.place);
    return &found->second.value;
  }

  /// Keeps the entry that is there, if one is.
  const T& insert(const Key& key, T value, size_t weight = 1) {
    if (const T* present = find(key)) return *present;
    while (!recent_.empty() && weight_ + weight > capacity_) erase(*recent_.back());
    const auto added = entries_.emplace(key, Entry{std::move(value), weight, {}}).first;
    recent_.push_front(&added->first);
    added->second.place = recent_.begin();
    weight_ += weight;
    return added->second.value;
  }

  void erase(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return;
    weight_ -= found->second.weight;
    recent_.erase(found->second.place);
    entries_.erase(found);
  }

  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    T value;
    size_t weight;
    std::list<const Key*>::iterator place;
  };

  size_t capacity_;
  size_t weight_ = 0;
  std::unordered_map<Key, Entry, Key::Hash> entries_;
  std::list<const Key*> recent_;
};

}  // namespace tutti

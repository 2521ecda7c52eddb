// Values by a call's key. When it is full, the value that was used longest ago goes.
#pragma once

#include <list>
#include <mutex>
#include <string>
#include <unordered_map>

namespace tileops {

template <class Value>
class Cache {
 public:
  // An empty value if there is none.
  Value find(std::string_view key) {
    std::lock_guard lock(mutex_);
    auto found = index_.find(key);
    if (found == index_.end()) return {};
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  void insert(std::string_view key, Value value) {
    std::lock_guard lock(mutex_);
    if (index_.contains(key)) return;  // Another thread made it meanwhile.
    entries_.emplace_front(key, std::move(value));
    index_.emplace(entries_.front().first, entries_.begin());
    key_bytes_ += key.size();
    while (entries_.size() > kCapacity || (key_bytes_ > kKeyBytes && entries_.size() > 1)) {
      key_bytes_ -= entries_.back().first.size();
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
  }

 private:
  static constexpr size_t kCapacity = 4096;      // A plan takes about 1 KiB.
  static constexpr size_t kKeyBytes = 16 << 20;  // With long lists of tensors, a key takes 100 KiB.
  using Entries = std::list<std::pair<std::string, Value>>;

  std::mutex mutex_;
  size_t key_bytes_ = 0;
  Entries entries_;                                                         // Most recently used first.
  std::unordered_map<std::string_view, typename Entries::iterator> index_;  // Keys are views of the entries' strings.
};

}  // namespace tileops

// Streams and events. All work is done at once, so these find races and never suffer from them.
//
// Each stream has a vector clock: for every stream, how much of its work is known to come earlier.
// Two uses of a block race if one of them writes and neither is known to come before the other.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

#include "state.h"

namespace standin {

using Clock = std::map<c10::StreamId, int64_t>;

inline thread_local c10::StreamId current_stream = 0;

class Streams {
 public:
  c10::StreamId create() {
    return ++created_;
  }

  // What an event that is recorded on the stream holds.
  Clock now(c10::StreamId stream) {
    std::lock_guard lock(mutex_);
    return clock_of(stream);
  }

  void wait(c10::StreamId stream, const Clock& event) {
    std::lock_guard lock(mutex_);
    merge(clock_of(stream), event);
  }

  // All work that the host queues from now on, on any stream, comes after the event.
  void wait_on_host(const Clock& event) {
    std::lock_guard lock(mutex_);
    merge(finished_, event);
  }

  void wait_on_host_for_all() {
    std::lock_guard lock(mutex_);
    for (const auto& [stream, clock] : clocks_) {
      merge(finished_, clock);
    }
  }

  // Note a kernel's use of the block at `data`. A new block belongs to the stream of its first use.
  void use(const void* data, bool writes) {
    if (created_ == 0 || data == nullptr) {
      return;
    }
    std::unique_lock lock(mutex_);
    Clock& clock = clock_of(current_stream);
    auto [block, is_new] = blocks_.try_emplace(data, Uses{current_stream});
    Uses& uses = block->second;
    bool reuses_early = is_new && !precedes(std::exchange(freed_[current_stream], {}), clock);
    bool is_ordered = precedes(uses.write, clock) && (!writes || precedes(uses.all, clock));
    uses.all[current_stream] = ++clock[current_stream];
    if (writes) {
      uses.all = uses.write = {{current_stream, clock[current_stream]}};
    }
    lock.unlock();
    if (!is_ordered) {
      tell_listener("race", writes ? "write" : "read");
    }
    if (reuses_early) {
      tell_listener("race", "reuse");
    }
  }

  void record_stream(const void* data, c10::StreamId stream) {
    std::lock_guard lock(mutex_);
    if (auto found = blocks_.find(data); found != blocks_.end()) {
      found->second.recorded.insert(stream);
    }
  }

  // CUDA's allocator hands a freed block to its own stream again at once, and first waits only for
  // the streams that were named to `record_stream`. That stream's next new block may be this one.
  void free(const void* data) {
    if (created_ == 0) {
      return;
    }
    std::lock_guard lock(mutex_);
    auto block = blocks_.extract(data);
    if (block.empty()) {
      return;
    }
    Uses& uses = block.mapped();
    for (c10::StreamId stream : uses.recorded) {
      uses.all.erase(stream);
    }
    merge(freed_[uses.owner], uses.all);
  }

 private:
  struct Uses {
    c10::StreamId owner;
    Clock write{};  // the last one
    Clock all{};    // that, and the reads since
    std::set<c10::StreamId> recorded{};
  };

  static void merge(Clock& into, const Clock& other) {
    for (const auto& [stream, time] : other) {
      into[stream] = std::max(into[stream], time);
    }
  }

  static bool precedes(const Clock& uses, Clock& clock) {
    return std::ranges::all_of(uses, [&](auto& use) { return use.second <= clock[use.first]; });
  }

  Clock& clock_of(c10::StreamId stream) {
    Clock& clock = clocks_[stream];
    merge(clock, finished_);
    return clock;
  }

  std::mutex mutex_;
  // Nothing is followed until there is a second stream.
  std::atomic<c10::StreamId> created_ = 0;
  std::map<c10::StreamId, Clock> clocks_;
  Clock finished_;
  std::map<c10::StreamId, Clock> freed_;  // the uses of blocks that a stream may get again
  std::unordered_map<const void*, Uses> blocks_;
};

// Never destroyed: tensors are still being freed while the process exits.
inline Streams& streams = *new Streams();

}  // namespace standin

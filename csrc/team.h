// How threads share the work of one call.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "vec.h"

namespace vlm {

// The threads of one call. Tasks are numbered through the whole call, so the counters never need resetting.
struct Team {
  Int size;
  float* workspace;  // as many floats as the most demanding operation asked for
  alignas(kCacheLine) std::atomic<Int> claimed = 0;
  alignas(kCacheLine) std::atomic<Int> finished = 0;
};

// One thread of a team. Every thread makes the same calls to `share`, with the same counts.
class Worker {
 public:
  explicit Worker(Team& team) : team(team) {}

  // Runs task(0) to task(count - 1), each on whichever thread is free, and returns when all are done.
  // It waits for tasks and not for threads, so a thread that wakes late holds nobody up.
  void share(Int count, auto task) {
    const Int first = std::exchange(end, end + count);
    Int done = 0;
    for (Int next = team.claimed.load(std::memory_order_relaxed); next < end;) {
      if (!team.claimed.compare_exchange_weak(next, next + 1, std::memory_order_relaxed)) continue;
      task(next - first);
      ++done;
      next = team.claimed.load(std::memory_order_relaxed);
    }
    if (done) team.finished.fetch_add(done, std::memory_order_release);
    for (Int spins = 0; team.finished.load(std::memory_order_acquire) < end; ++spins) relax(spins);
  }

  // The same for items too small to be tasks of their own.
  void share(Int count, Int per_task, auto item) {
    share(ceil_div(count, per_task), [&](Int task) {
      for (Int i = task * per_task; i < std::min(count, (task + 1) * per_task); ++i) item(i);
    });
  }

  Team& team;

 private:
  // A long wait may mean that the thread with the last task needs this core.
  static void relax(Int spins) {
    if (spins > 4000) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  Int end = 0;
};

// Aligned memory that is kept, so that its pages are not faulted in again.
class Buffer {
 public:
  float* reserve(Int floats) {
    if (size < floats * sizeof(float)) {
      // On ordinary pages, which fall in the L2 cache's sets at random, a large buffer evicts itself.
      const size_t alignment = floats * sizeof(float) > kHugePage / 8 ? kHugePage : kCacheLine;
      release_above(0);
      const size_t bytes = round_up(floats * sizeof(float), alignment);
      data.reset(static_cast<float*>(std::aligned_alloc(alignment, bytes)));
      if (!data) throw std::bad_alloc();
      size = bytes;
#ifdef MADV_HUGEPAGE
      if (alignment == kHugePage) madvise(data.get(), size, MADV_HUGEPAGE);
#endif
      std::memset(data.get(), 0, size);
    }
    return data.get();
  }

  void release_above(size_t bytes) {
    if (size > bytes) data.reset(), size = 0;
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;

  struct Free {
    void operator()(float* memory) const { std::free(memory); }
  };
  std::unique_ptr<float, Free> data;
  size_t size = 0;
};

// The calling thread's own memory, valid until it next asks.
inline float* scratch(Int floats) {
  static thread_local Buffer buffer;
  return buffer.reserve(floats);
}

}  // namespace vlm

// Memory that is too large for a thread's stack: from malloc, or in a library from its workspace.
#pragma once

#include "native.h"

namespace sl {

// Whole cache lines. What is too large to count becomes merely too large to allocate.
template <class T> SL_INLINE i64 bytes_for(i64 count) {
  constexpr u64 most = (u64(1) << 52) / sizeof(T);
  return ((u64(count) < most ? count : most) * sizeof(T) + 63) / 64 * 64;
}

// The most bytes that a kernel holds at once: on the thread that calls it, and on any other.
struct Demand {
  i64 first, other;

  void include(Demand more) {
    first = more.first > first ? more.first : first;
    other = more.other > other ? more.other : other;
  }
  i64 bytes(i64 threads) const { return first + (threads - 1) * other; }
};

#ifndef SL_LIBRARY

struct Heap {
  explicit Heap(const i64*) {}
  void* take(i64 bytes) const { return __builtin_malloc(bytes + 64); }
  void give_back(void* block) const { __builtin_free(block); }
};

#else

#ifndef _OPENMP
constexpr i64 kMostThreads = 1;
#elif defined(SL_MOST_THREADS)
constexpr i64 kMostThreads = SL_MOST_THREADS;
#else
constexpr i64 kMostThreads = 16;
#endif

// A stack for each thread.
class Regions {
 public:
  struct Region {
    i64 top, end;
  };

  Regions(i64 threads, i64 start, Demand demand) {
    for (i64 thread = 0; thread < threads; ++thread) {
      const i64 end = start + (thread ? demand.other : demand.first);
      regions_[thread] = {start, end};
      start = end;
    }
  }

#ifdef _OPENMP
  // The caller may be in a team of its own.
  Region& mine() {
    const i64 thread = omp_get_level() > level_ ? omp_get_ancestor_thread_num(level_ + 1) : 0;
    return regions_[thread < kMostThreads ? thread : kMostThreads];
  }
#else
  Region& mine() { return regions_[0]; }
#endif

 private:
#ifdef _OPENMP
  int level_ = omp_get_level();
#endif
  Region regions_[kMostThreads + 1] = {};  // any that no thread should need is empty
};

// The library's host puts the regions' address in front of a kernel's arguments.
struct Heap {
  Regions* regions;
  explicit Heap(const i64* args) : regions(reinterpret_cast<Regions*>(args[-1])) {}

  void* take(i64 bytes) const {
    Regions::Region& region = regions->mine();
    if (bytes > region.end - region.top) return nullptr;
    return reinterpret_cast<void*>((region.top += bytes) - bytes);
  }
  void give_back(void* block) const {
    if (block) regions->mine().top = i64(block);
  }
};

#endif

// `data` is null if there was none to be had.
template <class T> struct Scratch {
  Heap heap;
  void* block;
  T* data;
  Scratch(Heap from, i64 count) : heap(from), block(heap.take(bytes_for<T>(count))) {
    data = reinterpret_cast<T*>((reinterpret_cast<u64>(block) + 63) & ~u64(63));
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { heap.give_back(block); }
};

// N arrays in one block.
template <int N> struct Arena {
  i64 starts[N + 1];
  Scratch<char> memory;
  Arena(Heap heap, const i64 (&bytes)[N]) : memory(heap, add_up(bytes)) {}
  template <class T> T* part(int k) const { return reinterpret_cast<T*>(memory.data + starts[k]); }
  i64 add_up(const i64* bytes) {
    starts[0] = 0;
    for (int k = 0; k < N; ++k) starts[k + 1] = starts[k] + bytes[k];
    return starts[N];
  }
};

}  // namespace sl

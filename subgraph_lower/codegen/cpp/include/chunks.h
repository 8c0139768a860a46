// Shares the chunks of a loop nest among OpenMP's threads.
#pragma once

#include "native.h"

namespace sl {

// Where a part starts, of `parts` that are as equal as can be.
SL_INLINE i64 share(i64 count, i64 part, i64 parts) { return count * part / parts; }

// Whether the work at this position, out of a total, falls to the chunk.
SL_INLINE bool owns(i64 chunk, i64 chunks, i64 position, i64 total) {
  return position * chunks / total == chunk;
}

using RunChunk = int (*)(const void* work, i64 chunk);

#ifdef _OPENMP
// One thread's chunks. It takes them from the front, and any other thread from the back.
struct alignas(128) Backlog {
  i64 left, end;

  bool claim() { return __atomic_fetch_sub(&left, 1, __ATOMIC_RELAXED) > 0; }
  i64 take_last() { return __atomic_sub_fetch(&end, 1, __ATOMIC_RELAXED); }
};

// Cores differ in speed, so a thread that has finished takes what its neighbours have not begun.
SL_OUTLINE int run_on_threads(i64 chunks, i64 threads, RunChunk run, const void* work) {
  constexpr i64 neighbours = 3;
  Backlog* const logs = static_cast<Backlog*>(
      __builtin_alloca_with_align(threads * sizeof(Backlog), 8 * alignof(Backlog)));
  for (i64 thread = 0; thread < threads && chunks > threads; ++thread) {
    const i64 end = share(chunks, thread + 1, threads);
    logs[thread] = {end - share(chunks, thread, threads), end};
  }
  int faults = 0;
  SL_OPENMP(omp parallel for schedule(static) reduction(| : faults))
  for (i64 thread = 0; thread < threads; ++thread) {
    if (chunks == threads) {
      faults |= run(work, thread);
      continue;
    }
    for (i64 chunk = share(chunks, thread, threads); logs[thread].claim(); ++chunk)
      faults |= run(work, chunk);
    for (i64 further = 1; further <= neighbours && further < threads; ++further)
      for (Backlog& other = logs[(thread + further) % threads]; other.claim();)
        faults |= run(work, other.take_last());
  }
  return faults;
}
#endif

// A copy of the closure lets the compiler keep its captures in registers across stores.
template <class Work> __attribute__((noinline)) int run_chunk(const void* work, i64 chunk) {
  const Work own = *static_cast<const Work*>(work);
  return own(chunk);
}

// Runs every chunk once, however many threads OpenMP grants, and joins their faults.
template <class Work> SL_INLINE int parallel(i64 chunks, i64 threads, const Work& work) {
#ifdef _OPENMP
  if (chunks > 1 && threads > 1)  // A forked child must not touch the thread pool.
    return run_on_threads(chunks, chunks < threads ? chunks : threads, run_chunk<Work>, &work);
#endif
  int faults = 0;
  for (i64 chunk = 0; chunk < chunks; ++chunk) faults |= run_chunk<Work>(&work, chunk);
  return faults;
}

}  // namespace sl

// Lets Python handle its signals, such as Ctrl-C, while a loop with state runs.
#pragma once

#include "chunks.h"

#ifdef SL_LIBRARY  // There is no Python to listen for.
namespace sl {
struct Alarm {
  static constexpr i64 kPatience = 0;
  SL_INLINE bool allows(i64, i64&, int&) { return true; }
  template <class Work> int parallel(i64 chunks, i64 threads, Work work) {
    return sl::parallel(chunks, threads, work);
  }
};
}  // namespace sl
#else

extern "C" long clock();
extern "C" int sched_yield();
extern "C" int omp_get_num_threads();

namespace sl {

constexpr int kInterrupted = 128;  // It matches ir.Fault.

// runtime/interrupts.py fills this in.
struct Python {
  unsigned long main_thread, (*this_thread)();
  int (*lock)(), (*handle_signals)();
  void (*unlock)(int), (*take_error)(void**, void**, void**);
  void* error[3];
};

}  // namespace sl

extern "C" {
__attribute__((weak, visibility("default"))) sl::Python* sl_python;  // null without Python
}

namespace sl {

// The threads of one call share an alarm. Once it has gone off they all stop.
class Alarm {
 public:
  static constexpr i64 kPatience = 1 << 24;  // the work that a thread does between two looks

  // Counts a trip's work. It adds to the faults if the loop is to stop.
  __attribute__((always_inline)) bool allows(i64 work, i64& patience, int& faults) {
    if (SL_LIKELY((patience -= work) > 0)) return true;
    patience = kPatience;
    return !(faults |= look());
  }

  // For chunks that may never end, one for each thread.
  template <class Work> int parallel(i64 chunks, i64 threads, Work work) {
    finished_ = 0;
    return sl::parallel(chunks, threads, [=](i64 chunk) { return finish(chunks, work(chunk)); });
  }

 private:
  // In microseconds of the processor. Waiting for Python's lock may take five thousand.
  static constexpr long kInterval = 50000;

  // Only Python's main thread hears signals, so it stays until the others have finished.
  __attribute__((noinline)) int finish(i64 chunks, int faults) {
    if (faults) __atomic_store_n(&faults_, faults, __ATOMIC_RELAXED);
    __atomic_add_fetch(&finished_, 1, __ATOMIC_RELAXED);
#ifdef _OPENMP
    if (chunks == 1 || omp_get_num_threads() < chunks || !hears_signals()) return faults;
    for (i64 turn = 1; !faults && __atomic_load_n(&finished_, __ATOMIC_RELAXED) < chunks; ++turn) {
      if (turn % 256 == 0) sched_yield();
      if (turn % 65536 == 0) faults = look();
    }
#endif
    return faults;
  }

  static bool hears_signals() {
    return sl_python && sl_python->this_thread() == sl_python->main_thread;
  }

  __attribute__((noinline, cold)) int look() {
    const int faults = __atomic_load_n(&faults_, __ATOMIC_RELAXED);
    if (faults || !hears_signals()) return faults;
    const long now = clock();
    if (!looked_) looked_ = now;
    if (now - looked_ < kInterval) return 0;
    looked_ = now;
    Python& python = *sl_python;
    const int held = python.lock();
    const bool has_raised = python.handle_signals() != 0;
    if (has_raised) python.take_error(python.error, python.error + 1, python.error + 2);
    python.unlock(held);
    if (has_raised) __atomic_store_n(&faults_, kInterrupted, __ATOMIC_RELAXED);
    return has_raised ? kInterrupted : 0;
  }

  int faults_ = 0;
  i64 finished_ = 0;
  long looked_ = 0;
};

}  // namespace sl
#endif

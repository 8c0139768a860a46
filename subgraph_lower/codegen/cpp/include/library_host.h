// What a library's host needs, in place of Python: it calls kernels, and copies their results.
#pragma once

#include "kernel.h"

namespace sl {

inline i64 thread_count() {
#ifdef _OPENMP
  return min(omp_get_max_threads(), kMostThreads);
#else
  return 1;
#endif
}

// One call of the library. The kernels' heap is the part of the workspace from `start` on.
class Host {
 public:
  Host(i64 threads, i64 start, Demand demand)
      : threads_(threads), regions_(threads, start, demand) {}

  // The lowest of its faults, or 0.
  template <class... Arguments> int run(int (*kernel)(const i64*), Arguments... arguments) {
    const i64 args[] = {i64(&regions_), threads_, arguments...};
    const int faults = kernel(args + 1);
    return faults & -faults;
  }

 private:
  i64 threads_;
  Regions regions_;
};

template <class T> auto value_at(i64 address) {
  return load<kLanes>(reinterpret_cast<const T*>(address), 1)[0];
}

struct CopiedAxis {
  i64 size, to_stride, from_stride;
};

template <int Bytes> void copy_axes(i64 to, i64 from, const CopiedAxis* axis, int count) {
  const auto [size, to_stride, from_stride] = *axis;
  if (count == 1 && to_stride == 1 && from_stride == 1 && size > 0) {
    __builtin_memcpy(reinterpret_cast<char*>(to), reinterpret_cast<char*>(from), size * Bytes);
    return;
  }
  for (i64 at = 0; at < size; ++at, to += to_stride * Bytes, from += from_stride * Bytes) {
    if (count > 1) copy_axes<Bytes>(to, from, axis + 1, count - 1);
    else __builtin_memcpy(reinterpret_cast<char*>(to), reinterpret_cast<char*>(from), Bytes);
  }
}

template <int Bytes, int N> void copy(i64 to, i64 from, const CopiedAxis (&axes)[N]) {
  copy_axes<Bytes>(to, from, axes, N);
}

}  // namespace sl

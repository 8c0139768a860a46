// Comes first in a library's source, and sets up a compiler whose flags are not ours to choose.
#pragma once

#if !defined(__GNUC__) && !defined(__clang__)
#error "The kernels use the vector extensions of GCC and clang."
#elif defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "The kernels need exact arithmetic. Build this file with -fno-fast-math."
#endif

#define SL_LIBRARY 1

#ifdef __clang__
#pragma clang fp contract(off)
#pragma clang diagnostic ignored "-Weverything"
#else
#pragma GCC optimize("wrapv", "fp-contract=off", "no-strict-aliasing", "no-trapping-math")
#pragma GCC optimize("no-tree-vectorize", "no-exceptions")
#pragma GCC diagnostic ignored "-Warray-bounds"  // It does not see the masks of loads and stores.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wunused-but-set-parameter"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#endif

// Outside strict C++ these are macros, and a tensor may have such a name.
#undef linux
#undef unix
#undef i386

// The loops were laid out for registers of SL_WIDEST_BYTES. Narrower ones must imitate those.
#if (SL_WIDEST_BYTES == 64 && !(__AVX512F__ && __AVX512BW__ && __AVX512DQ__ && __AVX512VL__)) || \
    (SL_WIDEST_BYTES == 32 && !(__AVX2__ && __FMA__ && __F16C__))
#pragma message "This will be slow: give the compiler the -march flag that CMakeLists.txt names."
#define SL_PORTABLE_BYTES SL_WIDEST_BYTES
#endif

#ifdef _OPENMP  // <omp.h> may bring in macros that have the names of tensors.
extern "C" int omp_get_max_threads();
extern "C" int omp_get_level();
extern "C" int omp_get_ancestor_thread_num(int);
#endif

// clang has no pragma against exceptions. Unless nothing can throw, it needs the C++ runtime.
#ifdef __clang__
#define SL_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define SL_BEGIN_NOTHROW \
  SL_PRAGMA(clang attribute push(__attribute__((nothrow)), apply_to = hasType(functionType)))
#define SL_END_NOTHROW SL_PRAGMA(clang attribute pop)
#else
#define SL_BEGIN_NOTHROW
#define SL_END_NOTHROW
#endif

#define SL_HIDDEN __attribute__((visibility("hidden")))

// Defines `name` as the first `count` bytes of a file, which no compiler has to parse.
#ifdef __APPLE__
#define SL_BYTES_OF_FILE(name, path, count)                                      \
  asm(".pushsection __TEXT,__const\n.private_extern _" #name "\n.balign 64\n_" #name \
      ":\n.incbin \"" path "\", 0, " #count "\n.popsection")
#else
#define SL_BYTES_OF_FILE(name, path, count)                                           \
  asm(".pushsection .rodata\n.globl " #name "\n.hidden " #name "\n.balign 64\n" #name \
      ":\n.incbin \"" path "\", 0, " #count "\n.popsection")
#endif

// Checks every Vec operation and memory access against a plain loop over the scalar form.
// It stands alone, so that it also runs under an emulator. LANES is N in registers.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"

using namespace sl;

constexpr int N = LANES * kLanes;
static int failures;

static u64 random_bits() {
  static u64 state = 88172645463325252;
  state ^= state << 13, state ^= state >> 7, state ^= state << 17;
  return state;
}

template <class T> __attribute__((noinline)) T sample() {
  static const f64 edges[] = {0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -1, 0x1p31, -0x1p31, 0x1p63, 65520,
                              0x1p-25, 1e-40, __builtin_inf(), -__builtin_inf(), __builtin_nan("")};
  u64 bits = random_bits(), kind = random_bits() % 4;
  if constexpr (kSame<T, bool>) return bits & 1;
  else if (kind == 0) return reinterpret<T>(native::Word<T>(bits));
  else if (kind == 1) return cast<T>(edges[bits % 16]);
  else return T(i64(bits % 281) - 140) / T(kind == 2 ? 1 : 4);
}

template <class T> struct Lanes {
  T at[N];
  __attribute__((noinline)) explicit Lanes(bool small = false) {
    for (T& x : at) x = small ? T(i64(random_bits() % 201) - 100) : sample<T>();
  }
  __attribute__((noinline)) Lanes(Vec<T, N> x) {
    for (int i = 0; i < N; ++i) at[i] = x[i];
  }
  Vec<T, N> vec() const { return load<N>(at, N); }
};

template <class T> __attribute__((noinline)) void expect(T got, T want, const char* what) {
  if (memcmp(&got, &want, sizeof got) == 0 || (got != got && want != want)) return;
  if (++failures < 20)
    printf("%s: got %.17g, want %.17g in %s\n", what, f64(got), f64(want), __PRETTY_FUNCTION__);
}

#define EXPECT_LANES(vector, ...)                                                 \
  {                                                                               \
    Lanes got(vector);                                                            \
    for (int i = 0; i < N; ++i) expect<decltype(+got.at[0])>(got.at[i], __VA_ARGS__, #vector); \
  }
// The expression means the same for Vecs and for scalars a, b and c.
#define ELEMENTWISE(...)                                           \
  {                                                                \
    auto f = [](auto a, auto b, auto c) { return __VA_ARGS__; };   \
    Lanes got(f(x.vec(), y.vec(), m.vec()));                       \
    for (int i = 0; i < N; ++i)                                    \
      expect<decltype(+got.at[0])>(got.at[i], f(x.at[i], y.at[i], m.at[i]), #__VA_ARGS__); \
  }

template <class T> void check_arithmetic(bool small) {
  Lanes<T> x(small), y(small);
  Lanes<bool> m;
  ELEMENTWISE(where(c, a, b))
  ELEMENTWISE((a < b) ^ (a == b)) ELEMENTWISE((a > b) | !c) ELEMENTWISE((a <= b) & (a != b))
  ELEMENTWISE(a >= b) ELEMENTWISE(abs(a))
  ELEMENTWISE(maximum(a, b) == a) ELEMENTWISE(minimum(a, b) == b)
  ELEMENTWISE(maximum(a, b) == b) ELEMENTWISE(minimum(a, b) == a)
  if constexpr (kIsFloat<T>) {
    ELEMENTWISE(-a * b + a / b - a) ELEMENTWISE(fma(a, b, a))
    ELEMENTWISE(sqrt(a)) ELEMENTWISE(copysign(a, b))
    EXPECT_LANES(floor(x.vec()), __builtin_floor(x.at[i]))
    EXPECT_LANES(ceil(x.vec()), __builtin_ceil(x.at[i]))
    EXPECT_LANES(trunc(x.vec()), __builtin_trunc(x.at[i]))
    EXPECT_LANES(round(x.vec()), __builtin_rint(x.at[i]))
  } else if constexpr (!kSame<T, bool>) {
    ELEMENTWISE((-a * b + (~a & b)) ^ (a | b)) ELEMENTWISE(shl(a, b)) ELEMENTWISE(shr(a, b))
    ELEMENTWISE(where(b == T(0), b, truncdiv(a, b)))
    ELEMENTWISE(where(b == T(0), b, floordiv(a, b)))
    ELEMENTWISE(floordiv(a, decltype(a)(7))) ELEMENTWISE(floordiv(a, decltype(a)(-8)))
    ELEMENTWISE(truncdiv(a, decltype(a)(-1)))
  }
  ELEMENTWISE(cast<bool>(a)) ELEMENTWISE(cast<u8>(a)) ELEMENTWISE(cast<i8>(a))
  ELEMENTWISE(cast<i16>(a)) ELEMENTWISE(cast<i32>(a)) ELEMENTWISE(cast<i64>(a))
  ELEMENTWISE(cast<bf16>(a)) ELEMENTWISE(cast<f16>(a))
  ELEMENTWISE(cast<f32>(a)) ELEMENTWISE(cast<f64>(a))
}

template <class T, int D> void check_moves_by(const Lanes<T>& x, const Lanes<T>& fill) {
  EXPECT_LANES(shift_up<D>(x.vec(), fill.vec()), i < D ? fill.at[i] : x.at[i - D])
  EXPECT_LANES(swap_lanes<D>(x.vec()), x.at[i ^ D])
  if constexpr (D == 2) check_moves_by<T, 3>(x, fill);
  if constexpr (D != 3 && 2 * D < N) check_moves_by<T, 2 * D>(x, fill);
}

template <class T> void check_moves() {
  Lanes<T> x, fill, small(true);
  check_moves_by<T, 1>(x, fill);
  EXPECT_LANES(reversed(x.vec()), x.at[N - 1 - i])
  EXPECT_LANES(broadcast_last(x.vec()), x.at[N - 1])
  T sum = 0, top = x.at[0];
  for (int i = 0; i < N; ++i) sum = sum + small.at[i], top = maximum(top, x.at[i]);
  expect(reduce_add(small.vec()), sum, "reduce_add");
  expect<T>(reduce_max(x.vec()) + T(0), top + T(0), "reduce_max");
  if constexpr (!kSame<T, bool>) EXPECT_LANES((iota<T, N>()), T(i))

  T square[kLanes][kLanes];
  Vec<T, kLanes> rows[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    for (T& value : square[i]) value = sample<T>();
    rows[i] = load<kLanes>(square[i], kLanes);
  }
  transpose(rows);
  for (int i = 0; i < kLanes * kLanes; ++i)
    expect(rows[i / kLanes][i % kLanes], square[i % kLanes][i / kLanes], "transpose");
}

// A page between two that fault when touched.
static const long kPage = sysconf(_SC_PAGESIZE);
static char* guarded_page() {
  auto pages = (char*)mmap(0, 3 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages + kPage, kPage, PROT_READ | PROT_WRITE);
  return pages + kPage;
}
static char *page = guarded_page(), *wanted_page = guarded_page();

enum Kind { kRun, kReversed, kBy2, kBy3, kBy4, kBy7, kStrided, kOffsets32, kOffsets64, kKinds };

template <class S, class V, class... Mask>
__attribute__((noinline)) V swap_values(int kind, S* p, const i64* at, V x, int n, Mask... mask) {
  V old;
  Vec<i64, N> offsets = load<N>(at, N);
#define SWAP(kind, loader, storer, ...)                                                       \
  case kind:                                                                                  \
    return old = loader<N>(__VA_ARGS__, n, mask...), storer(__VA_ARGS__, x, n, mask...), old;
  switch (kind) {
    default:
      SWAP(kRun, load, store, p)
      SWAP(kReversed, load_reversed, store_reversed, p)
      SWAP(kBy2, load_strided, store_strided, p, Distance<2>{})
      SWAP(kBy3, load_strided, store_strided, p, Distance<3>{})
      SWAP(kBy4, load_strided, store_strided, p, Distance<4>{})
      SWAP(kBy7, load_strided, store_strided, p, Distance<7>{})
      SWAP(kStrided, load_strided, store_strided, p, at[1])
      SWAP(kOffsets32, gather, scatter, p, cast<i32>(offsets))
      SWAP(kOffsets64, gather, scatter, p, offsets)
  }
}

template <class S> void check_memory(int kind) {
  int n = random_bits() % 2 ? N : random_bits() % (N + 1), masking = random_bits() % 4;
  i64 strides[kKinds] = {1, -1, 2, 3, 4, 7, i64(random_bits() % 9) - 4, 1, 1};
  bool shuffled = kind >= kOffsets32 && random_bits() % 2, at_end = random_bits() % 2;
  Lanes<Wide<S>> x;
  Lanes<bool> mask;
  i64 at[N], lowest = 1000, highest = -1000;
  for (int i = 0; i < N; ++i) {
    at[i] = shuffled ? i64(random_bits() % 40) - 20 : i * strides[kind];
    if (masking) mask.at[i] = masking > 1;
    if (i < n && mask.at[i]) lowest = minimum(lowest, at[i]), highest = maximum(highest, at[i]);
  }
  // The outermost live lane is next to a guard page.
  i64 start = at_end ? kPage - (highest + 1) * i64(sizeof(S)) : -lowest * i64(sizeof(S));
  S *p = reinterpret_cast<S*>(page + start), *wanted = reinterpret_cast<S*>(wanted_page + start);
  for (int i = 0; i < kPage / 8; ++i) reinterpret_cast<u64*>(page)[i] = random_bits();
  memcpy(wanted_page, page, kPage);

  auto old = masking == 3 ? swap_values(kind, p, at, x.vec(), n)
                          : swap_values(kind, p, at, x.vec(), n, mask.vec());
  EXPECT_LANES(old, load(wanted + at[i], i < n && mask.at[i]))
  for (int i = 0; i < n; ++i) store(wanted + at[i], x.at[i], mask.at[i]);
  expect(memcmp(page, wanted_page, kPage) == 0 ? -1 : kind, -1, __PRETTY_FUNCTION__);
}

template <class... T> void check_values(int round) {
  (check_arithmetic<T>(round % 2), ...);
  (check_moves<T>(), ...);
}
template <class... S> void check_storage(int round) { (check_memory<S>(round % kKinds), ...); }

int main() {
  for (int round = 0; round < 1200; ++round) {
    check_values<VALUE_TYPES>(round);
    check_storage<STORAGE_TYPES>(round);
    int n = round % (N + 1);
    expect(any(first_lanes<N>(n)), n > 0, "any");
    expect(all(first_lanes<N>(n)), n == N, "all");
  }
  return failures != 0;
}

// Lets code that clang compiled run on the threads of torch's OpenMP runtime.
//
// clang turns OpenMP pragmas into calls of LLVM's runtime (__kmpc_*), and torch ships GNU's, which
// lacks them. Loading both would start two pools of threads that spin against each other, so the
// calls are served here, from the GNU entry points that every runtime on Linux has.
//
// Served: parallel, for with a static schedule, barrier and reduction.
// Anything else leaves a symbol undefined, and the library does not load.
#if defined(__clang__) && defined(__ELF__) && (defined(__x86_64__) || defined(__aarch64__))

namespace clang_openmp {

// Bound by symbol, so that kernels may declare the same functions in their own way.
void parallel(void (*)(void*), void*, unsigned, unsigned) __asm__("GOMP_parallel");
void begin_parallel(void (*)(void*), void*, unsigned) __asm__("GOMP_parallel_start");
void end_parallel() __asm__("GOMP_parallel_end");
void barrier() __asm__("GOMP_barrier");
void lock() __asm__("GOMP_critical_start");
void unlock() __asm__("GOMP_critical_end");
int thread_number() __asm__("omp_get_thread_num");
int team_size() __asm__("omp_get_num_threads");

// Calls function(words[0], ..., words[count - 1]), which C++ cannot say. A region takes one word
// for each variable that it uses. `count` is even, which keeps the stack aligned, and at least 8.
void apply(void* function, void** words, long count) __asm__("clang_openmp_apply");
__asm__(
    ".pushsection .text\n.p2align 4\nclang_openmp_apply:\n"
#ifdef __x86_64__
    "push %rbp; mov %rsp, %rbp; mov %rdi, %r11; mov %rsi, %r10\n"
    "1: pushq -8(%r10,%rdx,8); dec %rdx; cmp $6, %rdx; jg 1b\n"
    "mov (%r10), %rdi; mov 8(%r10), %rsi; mov 16(%r10), %rdx\n"
    "mov 24(%r10), %rcx; mov 32(%r10), %r8; mov 40(%r10), %r9\n"
    "call *%r11; leave; ret\n"
#else
    "stp x29, x30, [sp, -16]!; mov x29, sp; mov x9, x0; add x10, x1, x2, lsl 3\n"
    "1: ldp x11, x12, [x10, -16]!; stp x11, x12, [sp, -16]!; cmp x10, x1; b.hi 1b\n"
    "ldp x0, x1, [sp], 16; ldp x2, x3, [sp], 16; ldp x4, x5, [sp], 16; ldp x6, x7, [sp], 16\n"
    "blr x9; mov sp, x29; ldp x29, x30, [sp], 16; ret\n"
#endif
    ".popsection\n");

struct Region {
  void* function;
  void** words;
  long count;
};

static thread_local int requested_threads;

static void run_region(void* data) {
  const Region& region = *static_cast<Region*>(data);
  apply(region.function, region.words, region.count);
}

// The thread identifiers that clang passes around are only ever passed back, so all are 0.
static void fork_call(void*, int variables, void* function, ...) {
  static int identifier;
  const long count = variables < 6 ? 8 : (variables + 3) / 2 * 2;
  void** words = static_cast<void**>(__builtin_alloca(count * sizeof(void*)));
  words[0] = words[1] = &identifier;
  __builtin_va_list arguments;
  __builtin_va_start(arguments, function);
#pragma clang loop unroll(disable)
  for (int i = 0; i < variables; i++) words[2 + i] = __builtin_va_arg(arguments, void*);
  __builtin_va_end(arguments);
  Region region{function, words, count};
  const int threads = requested_threads;
  requested_threads = 0;
  parallel(run_region, &region, threads, 0);
}

// A region whose `if` is false still needs a team of its own. Inside another region, its loops and
// barriers would otherwise be shared with threads that never reach them.
static void begin_alone() { requested_threads = 0, begin_parallel([](void*) {}, nullptr, 1); }
static void end_alone() { end_parallel(); }

static void request_threads(void*, int, int threads) { requested_threads = threads; }
static int zero() { return 0; }
static void wait_for_team() { barrier(); }
static int enter_critical() { return lock(), 1; }  // To a reduction, 1 says: combine in place.
static void leave_critical() { unlock(); }

// clang numbers a loop's iterations from 0 in steps of 1. Bounds are inclusive.
template <class T>
static void static_share(void*, int, int schedule, int* has_last, T* low, T* high, T* stride, T,
                         T chunk) {
  const long thread = thread_number(), threads = team_size(), trips = long(*high) + 1;
  constexpr int kUnchunked = 34;
  if ((schedule & 0xffff) == kUnchunked) {
    const long each = trips / threads, rest = trips % threads;
    const long begin = thread * each + (thread < rest ? thread : rest);
    const long end = begin + each + (thread < rest);
    *low = begin, *high = end - 1, *stride = trips, *has_last = begin < end && end == trips;
  } else {
    *low = thread * chunk, *high = *low + chunk - 1, *stride = threads * chunk;
    *has_last = (trips - 1) / chunk % threads == thread;
  }
}

// The assembler ties the names together. Were the optimiser to see these as definitions of its
// runtime, it would assume things about them that do not hold.
#ifdef __x86_64__
#define SERVE(entry, function) __asm__(".set __kmpc_" #entry ", %P0" : : "X"(+function))
#else
#define SERVE(entry, function) __asm__(".set __kmpc_" #entry ", %0" : : "S"(+function))
#endif

__attribute__((used)) static void serve() {
  SERVE(fork_call, fork_call);
  SERVE(push_num_threads, request_threads);
  SERVE(serialized_parallel, begin_alone);
  SERVE(end_serialized_parallel, end_alone);
  SERVE(global_thread_num, zero);
  SERVE(barrier, wait_for_team);
  SERVE(reduce, enter_critical);
  SERVE(end_reduce, leave_critical);
  SERVE(reduce_nowait, enter_critical);
  SERVE(end_reduce_nowait, leave_critical);
  SERVE(for_static_init_4, static_share<int>);
  SERVE(for_static_init_4u, static_share<unsigned>);
  SERVE(for_static_init_8, static_share<long>);
  SERVE(for_static_init_8u, static_share<long>);
  SERVE(for_static_fini, zero);
}

#undef SERVE

}  // namespace clang_openmp
#endif

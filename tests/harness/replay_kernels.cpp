// The first process of an emulated machine. Each line of /launches is
//   LIBRARY ENTRY BEFORE AFTER COUNT (TYPE START END)...
// where the two files are images as run_kernel.cpp takes them, or is just the name of a program.
// It prints a line for each that fails or ends with other numbers, and then how many it ran.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/reboot.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>

static char* mapped(const char* path) {
  int file = open(path, O_RDONLY);
  return (char*)mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
}

static double number(char type, const char* at) {
  if (type == 'd') return *(const double*)at;
  if (type == 'f') return *(const float*)at;
  if (type == 'h') return *(const _Float16*)at;
  return __builtin_bit_cast(float, uint32_t(*(const uint16_t*)at) << 16);
}

static int replay(char* line) {
  const auto next = [] { return strtok(nullptr, " \n"); };
  const char *file = strtok(line, " \n"), *name = next();
  if (!name) return execl(file, file, nullptr);
  void* library = dlopen(file, RTLD_NOW);
  if (!library) return puts(dlerror());
  char *got = mapped(next()), *want = mapped(next());
  auto words = (int64_t*)got, args = words + 2;
  for (int64_t buffer = 1; buffer <= words[1]; ++buffer) args[buffer] += int64_t(got);
  if (((int (*)(const int64_t*))dlsym(library, name))(args) != *(int64_t*)want) return puts("faults");
  for (long left = atol(next()); left > 0; --left) {
    const char type = *next();
    const long start = atol(next()), end = atol(next());
    const int size = type == 'd' ? 8 : type == 'f' ? 4 : type == 'i' ? 1 : 2;
    const double tolerance = type == 'd' ? 1e-10 : type == 'f' ? 1e-4 : 1e-2;
    if (!memcmp(got + start, want + start, end - start)) continue;
    if (type == 'i') return puts("integers differ");
    for (long at = start; at + size <= end; at += size) {
      const double a = number(type, got + at), b = number(type, want + at);
      const bool is_near = std::isfinite(b) && fabs(a - b) <= tolerance * (1 + fabs(b));
      if (!(a == b || (a != a && b != b) || is_near)) return printf("%g is not %g\n", a, b);
    }
  }
  return 0;
}

int main() {
  setvbuf(stdout, nullptr, _IONBF, 0);
  char* lines = mapped("/launches");
  int count = 0;
  for (char *rest, *line = strtok_r(lines, "\n", &rest); line; line = strtok_r(nullptr, "\n", &rest)) {
    if (!fork()) _exit(replay(line) != 0);
    int status;
    wait(&status);
    if (status) printf("FAILED with status %d: %.150s\n", status, line);
    ++count;
  }
  printf("ran %d\n", count);
  tcdrain(1);
  reboot(RB_POWER_OFF);
}

// run_kernel LIBRARY ENTRY FILE calls one kernel on a file, for a machine that is only emulated.
// The file starts with 64-bit words: the faults (written here), the number of buffers, and the
// kernel's arguments, with each buffer as an offset into the file.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  void* entry = library ? dlsym(library, argv[2]) : nullptr;
  if (!entry) return std::fputs(dlerror(), stderr), 1;
  int file = open(argv[3], O_RDWR);
  void* base = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (base == MAP_FAILED) return std::perror(argv[3]), 1;
  auto words = static_cast<int64_t*>(base), args = words + 2;
  for (int64_t buffer = 1; buffer <= words[1]; ++buffer) args[buffer] += int64_t(base);
  words[0] = reinterpret_cast<int (*)(const int64_t*)>(entry)(args);
}

// Preloaded under glibc, this makes one chosen allocation fail.
#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// The allocation that takes this to zero fails. Each thread has its own.
__thread long countdown __attribute__((tls_model("initial-exec")));
long failures;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static int fails(void) {
  if (!countdown || --countdown) return 0;
  errno = ENOMEM;
  return ++failures;
}

void *malloc(size_t size) { return fails() ? NULL : __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return fails() ? NULL : __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return fails() ? NULL : __libc_realloc(old, size); }

int posix_memalign(void **result, size_t alignment, size_t size) {
  return !fails() && (*result = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

void *mmap64(void *at, size_t size, int access, int flags, int file, off64_t offset) {
  return fails() ? MAP_FAILED : (void *)syscall(SYS_mmap, at, size, access, flags, file, offset);
}

void *mremap(void *old, size_t size, size_t room, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  void *to = flags & MREMAP_FIXED ? va_arg(rest, void *) : NULL;
  va_end(rest);
  return fails() ? MAP_FAILED : (void *)syscall(SYS_mremap, old, size, room, flags, to);
}

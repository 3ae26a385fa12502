// Enough of CUDA to run the kernels on a CPU.
//
// Blocks, and the threads of each, run in a new random order at every launch. A thread may give way
// to the others before an atomic, and waits for its team at each shuffle.
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

using std::fabs;
using std::sqrt;

#define __CUDACC__
#define __global__
#define __launch_bounds__(threads, blocks)
#define __device__ static
#define __forceinline__ inline

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

namespace emulator {

constexpr unsigned MOST = 256, STACK = 64 << 10;

struct Fiber { ucontext_t context; bool is_done; };

static ucontext_t scheduler;
static Fiber fibers[MOST], *running;
static char* stacks;
static unsigned order[MOST], started, shuffles[MOST];
static bool has_ended[MOST];
static double posted[MOST][2];
static const char* fault;
static void (*body)();
static unsigned long long dice = 1;

static unsigned roll(unsigned sides) {
  dice = dice * 6364136223846793005ULL + 1442695040888963407ULL;
  return (dice >> 33) % sides;
}

static void give_way() {
  unsigned me = threadIdx.x;
  swapcontext(&running->context, &scheduler);
  threadIdx.x = me;
}

// Runs one thread after another, until none is left to start.
static void work() {
  while (started < blockDim.x) {
    threadIdx.x = order[started++];
    body();
    has_ended[threadIdx.x] = true;
  }
  running->is_done = true;
}

static void run_block() {
  for (unsigned i = 0; i < blockDim.x; i++) {
    unsigned j = roll(i + 1);
    order[i] = order[j], order[j] = i;
    shuffles[i] = has_ended[i] = 0;
  }
  unsigned count = started = 0;
  for (; started < blockDim.x; count++) {
    running = fibers + count;
    running->is_done = false;
    if (!running->context.uc_link) getcontext(&running->context);
    running->context.uc_stack = {stacks + count * STACK, 0, STACK};
    running->context.uc_link = &scheduler;
    makecontext(&running->context, work, 0);
    swapcontext(&scheduler, &running->context);
  }
  for (bool any = true; any;) {
    any = false;
    for (running = fibers; running < fibers + count; running++)
      if (!running->is_done) any = true, swapcontext(&scheduler, &running->context);
  }
}

template <class T> static T shuffle(unsigned mask, T value, unsigned lane) {
  unsigned me = threadIdx.x, warp = me / 32 * 32, turn = ++shuffles[me];
  if (!(mask >> me % 32 & mask >> lane & 1)) fault = "a shuffle's mask lacks one of its two lanes";
  posted[me][turn % 2] = value;
  for (unsigned other = warp; other < warp + 32; other++)
    while (!fault && mask >> other % 32 & 1 && shuffles[other] < turn) {
      if (has_ended[other]) fault = "a shuffle waits for a thread that has ended";
      give_way();
    }
  return (T)posted[warp + lane][turn % 2];
}

// Each argument is its bytes, as the driver would get them.
struct Argument { const void* bytes; size_t size; };

template <class T> static T unpack(Argument argument) {
  T value = {};
  if (argument.size == sizeof(T)) memcpy((void*)&value, argument.bytes, sizeof(T));
  else fault = "an argument has the wrong size";
  return value;
}

template <class... T>
static const char* launch(
    void (*kernel)(T...), unsigned blocks, unsigned threads, const Argument* given, size_t count) {
  if (count != sizeof...(T) || !blocks || threads > MOST) return "the launch has the wrong shape";
  fault = nullptr;
  auto bind = [kernel](T... values) { return [=] { kernel(values...); }; };
  struct Call {
    decltype(bind(T{}...)) run;
    Call(decltype(bind) bind, T... values) : run(bind(values...)) {}
  } call{bind, unpack<T>(*given++)...};  // braces keep the order
  static Call* current;
  current = &call, body = [] { current->run(); }, blockDim.x = threads;
  if (!stacks) stacks = (char*)malloc(MOST * STACK);
  unsigned first = roll(blocks), is_backwards = roll(2);
  for (unsigned i = 0; i < blocks && !fault; i++) {
    blockIdx.x = (first + (is_backwards ? blocks - i : i)) % blocks;
    run_block();
  }
  return fault;
}

}  // namespace emulator

static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

template <class T> static T atomicCAS(T* address, T expected, T value) {
  if (!emulator::roll(8)) emulator::give_way();
  T old = *address;
  if (old == expected) *address = value;
  return old;
}

template <class T> static void atomicMin(T* address, T value) {
  if (!emulator::roll(8)) emulator::give_way();
  if (value < *address) *address = value;
}

template <class T> static void atomicMax(T* address, T value) {
  if (!emulator::roll(8)) emulator::give_way();
  if (value > *address) *address = value;
}

template <class T> static T __shfl_xor_sync(unsigned mask, T value, int apart) {
  return emulator::shuffle(mask, value, threadIdx.x % 32 ^ apart);
}

template <class T> static T __shfl_sync(unsigned mask, T value, int lane, int width) {
  return emulator::shuffle(mask, value, threadIdx.x % 32 / width * width + lane);
}

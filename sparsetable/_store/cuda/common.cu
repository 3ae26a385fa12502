// What all the kernels share. Every argument, and every field of one, takes eight bytes.

using namespace st;

typedef long long i64;
typedef unsigned char u8;

// The kernels are bound by memory latency, so occupancy matters more than registers.
// A module that would spill them is compiled for fewer BLOCKS at a time.
#ifndef BLOCKS
#define BLOCKS 4
#endif
#define KERNEL extern "C" __global__ void __launch_bounds__(256, BLOCKS)
#define NO_UNROLL _Pragma("unroll 1")
#define EACH(v, count) _Pragma("unroll") for (int v = 0; v < (count); v++)

ST_FN i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// Each of `count` items goes to a team of 2**bits neighbouring threads: a warp at most.
struct Teams { i64 count, bits; };

struct Member { i64 item; int lane, lanes; bool is_idle; };

ST_FN Member member_of(Teams teams) {
  i64 item = thread_number() >> teams.bits;
  int lanes = 1 << teams.bits;
  return {item, (int)threadIdx.x & (lanes - 1), lanes, item >= teams.count};
}

// Rows that lie `stride` bytes apart: from `first` on, or in pages of 2**shift rows.
struct Rows { char* first; char* const* pages; i64 stride, shift; };

template <class T> ST_FN T* row_at(Rows rows, i64 i) {
  if (!rows.pages) return (T*)(rows.first + i * rows.stride);
  return (T*)(rows.pages[i >> rows.shift] + (i & ((1LL << rows.shift) - 1)) * rows.stride);
}

// Elements that are moved by one instruction.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

// to[j] = convert(from[j]) for a member's share of j. Four loads are in flight at once.
template <class To, class From, class Convert>
ST_FN void move_row(To* to, const From* from, i64 count, Member me, Convert convert) {
  NO_UNROLL for (i64 j = me.lane; j < count; j += 4 * me.lanes) {
    From loaded[4];
    EACH(u, 4) if (j + u * me.lanes < count) loaded[u] = from[j + u * me.lanes];
    EACH(u, 4) if (j + u * me.lanes < count) to[j + u * me.lanes] = convert(loaded[u]);
  }
}

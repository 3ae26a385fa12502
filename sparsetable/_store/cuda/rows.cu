// Rows of ELEMENT, taken VECTOR elements at a time: their conversions and first values.

struct Float16 { u16 bits; };
struct BFloat16 { u16 bits; };

// `widen` converts to the type that arithmetic is done in. `narrow` rounds back to the nearest
// value, and `dither` rounds back stochastically.
template <class T> ST_FN T widen(T x) { return x; }
ST_FN float widen(Float16 x) { return from_float16(x.bits); }
ST_FN float widen(BFloat16 x) { return from_bfloat16(x.bits); }

template <class T> ST_FN void narrow(T* to, T x) { *to = x; }
ST_FN void narrow(Float16* to, float x) { to->bits = to_float16(x); }
ST_FN void narrow(BFloat16* to, float x) { to->bits = to_bfloat16(x); }

template <class T> ST_FN void dither(T* to, T x, u32) { *to = x; }
ST_FN void dither(Float16* to, float x, u32 noise) { narrow(to, dither_float16(x, noise)); }
ST_FN void dither(BFloat16* to, float x, u32 noise) { to->bits = dither_bfloat16(x, noise); }

typedef decltype(widen(ELEMENT{})) Number;
typedef Pack<ELEMENT, VECTOR> Stored;
typedef Pack<Number, VECTOR> Wide;

ST_FN Wide widened(Stored x) {
  Wide wide;
  EACH(v, VECTOR) wide.at[v] = widen(x.at[v]);
  return wide;
}

ST_FN Stored narrowed(Wide x) {
  Stored stored;
  EACH(v, VECTOR) narrow(stored.at + v, x.at[v]);
  return stored;
}

enum Distribution { CONSTANT, UNIFORM, NORMAL };

struct First { i64 distribution; double shift, scale; u64 seed; };
struct State { Rows rows; double first; };  // one that the optimizer lacks has a stride of zero

struct Table {
  i64 size, vectors;  // rows, and Packs in each
  Rows values;
  State states[2];
  First first;
  i64 has_padding, padding_key;
};

ST_FN Stored first_vector(First first, i64 key, i64 j) {
  u64 source = stream(first.seed, key, 0);
  Wide x;
  EACH(v, VECTOR) {
    u32 at = (u32)j * VECTOR + v;
    float unit = first.distribution == NORMAL ? unit_normal(source, at) : unit_uniform(source, at);
    double drawn = first_value(unit, first.shift, first.scale);
    x.at[v] = (Number)(first.distribution == CONSTANT ? first.shift : drawn);
  }
  return narrowed(x);
}

// Start the rows from table.size on: their states, and their values unless they are to be set.
KERNEL first_rows(Teams teams, Table table, const i64* keys, const i64* slots, i64 with_values) {
  Member me = member_of(teams);
  if (me.is_idle || slots[me.item] < table.size) return;
  i64 slot = slots[me.item];
  NO_UNROLL for (i64 j = me.lane; with_values && j < table.vectors; j += me.lanes)
    row_at<Stored>(table.values, slot)[j] = first_vector(table.first, keys[me.item], j);
  EACH(k, 2) {
    State state = table.states[k];
    NO_UNROLL for (i64 j = me.lane; j < state.rows.stride / (i64)sizeof(Number); j += me.lanes)
      row_at<Number>(state.rows, slot)[j] = (Number)state.first;
  }
}

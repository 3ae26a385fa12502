// The largest magnitudes in a gradient and in a table, from which the host proves a step safe.

// The bits of |x|. As integers they are in the order of the numbers, and NaN is above them all.
ST_FN u32 magnitude(float x) { return bits_of(x) & ~0U >> 1; }
ST_FN u64 magnitude(double x) { u64 bits; memcpy(&bits, &x, 8); return bits & ~0ULL >> 1; }

// The largest that one thread has seen.
struct Largest {
  decltype(magnitude(Number{})) bits = 0;
};

ST_FN void note(Largest* largest, Number x) {
  if (magnitude(x) > largest->bits) largest->bits = magnitude(x);
}

// A plain read spares most threads the atomic. If it is stale, it is too low.
ST_FN void raise_bound(u64* bound, Largest largest) {
  if (largest.bits > *bound) atomicMax(bound, (u64)largest.bits);
}

struct Bounds { u64 value, state; };

// As sum_groups, but it leaves the empty groups out.
KERNEL sum_and_measure(Teams teams, Terms terms, Wide* sums, u64* bound) {
  Member me = member_of(teams);
  if (me.is_idle || terms.starts[me.item] == terms.starts[me.item + 1]) return;
  Largest largest;
  NO_UNROLL for (i64 j = me.lane; j < terms.vectors; j += me.lanes) {
    Wide sum = sums[me.item * terms.vectors + j] = sum_group(terms, me.item, j);
    EACH(v, VECTOR) note(&largest, sum.at[v]);
  }
  raise_bound(bound, largest);
}

// After a write that is not a step.
KERNEL measure_rows(Teams teams, Table table, const i64* slots, Bounds* bounds) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  Largest value, state;
  NO_UNROLL for (i64 j = me.lane; j < table.vectors; j += me.lanes) {
    Wide x = widened(row_at<Stored>(table.values, slots[me.item])[j]);
    EACH(v, VECTOR) note(&value, x.at[v]);
  }
  EACH(k, 2) {
    Rows rows = table.states[k].rows;
    NO_UNROLL for (i64 j = me.lane; j < rows.stride / (i64)sizeof(Number); j += me.lanes)
      note(&state, row_at<Number>(rows, slots[me.item])[j]);
  }
  raise_bound(&bounds->value, value);
  raise_bound(&bounds->state, state);
}

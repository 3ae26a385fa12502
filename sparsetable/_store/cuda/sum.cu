// Summing the terms of each distinct key, without atomics.
//
// A key's terms are cut into pieces of PIECE. Each is summed in order, and then the pieces are. So
// a hot key is spread over many teams, and the bits of a sum depend on its own terms alone.

// Sorted by group: place p adds weights[p] * rows[sources[p]], and group g begins at starts[g].
struct Terms {
  Rows rows;
  i64 vectors;
  const i64* sources;
  const Number* weights;  // or null: one
  const i64* starts;
  Wide* pieces;  // row p / PIECE is for the piece that begins at p, unless it is a group's first
};

ST_FN Wide sum_piece(const Terms& terms, i64 start, i64 group_stop, i64 j) {
  i64 stop = start + PIECE < group_stop ? start + PIECE : group_stop;
  Wide sum = {};
#pragma unroll 4
  for (i64 p = start; p < stop; p++) {
    Wide term = row_at<Wide>(terms.rows, terms.sources[p])[j];
    Number weight = terms.weights ? terms.weights[p] : (Number)1;
    EACH(v, VECTOR) sum.at[v] = (Number)(sum.at[v] + weight * term.at[v]);
  }
  return sum;
}

ST_FN Wide sum_group(const Terms& terms, i64 group, i64 j) {
  i64 start = terms.starts[group], stop = terms.starts[group + 1];
  Wide sum = sum_piece(terms, start, stop, j);
#pragma unroll 4
  for (i64 p = start + PIECE; p < stop; p += PIECE) {
    Wide piece = terms.pieces[p / PIECE * terms.vectors + j];
    EACH(v, VECTOR) sum.at[v] = (Number)(sum.at[v] + piece.at[v]);
  }
  return sum;
}

// Sums every piece but each group's first. A team takes PIECE consecutive places. At most one such
// piece begins among them, and it belongs to the group at the first place.
KERNEL sum_later_pieces(Teams teams, Terms terms, const i64* order, const int* numbers) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  i64 group = numbers[order[me.item * PIECE]];
  i64 first = terms.starts[group], stop = terms.starts[group + 1];
  i64 start = me.item * PIECE + first % PIECE;
  NO_UNROLL for (i64 j = me.lane; first < start && start < stop && j < terms.vectors; j += me.lanes)
    terms.pieces[me.item * terms.vectors + j] = sum_piece(terms, start, stop, j);
}

KERNEL sum_groups(Teams teams, Terms terms, Wide* sums) {
  Member me = member_of(teams);
  NO_UNROLL for (i64 j = me.lane; !me.is_idle && j < terms.vectors; j += me.lanes)
    sums[me.item * terms.vectors + j] = sum_group(terms, me.item, j);
}

KERNEL add_groups(Teams teams, Table table, Terms terms, const i64* slots) {
  Member me = member_of(teams);
  NO_UNROLL for (i64 j = me.lane; !me.is_idle && j < terms.vectors; j += me.lanes) {
    Stored* stored = row_at<Stored>(table.values, slots[me.item]) + j;
    Wide x = widened(*stored), sum = sum_group(terms, me.item, j);
    EACH(v, VECTOR) x.at[v] = (Number)(x.at[v] + sum.at[v]);
    *stored = narrowed(x);
  }
}

// Lookup and pooling in a table of floats. The keys' slots have been found.

enum Missing { INIT, ZEROS, KEEP };
enum Pooling { SUM, MEAN, MAX };

ST_FN bool is_padding(const Table& table, i64 key) {
  return table.has_padding && key == table.padding_key;
}

KERNEL read_rows(
    Teams teams, Table table, const i64* keys, const i64* slots, i64 missing, Wide* out) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  Wide* to = out + me.item * table.vectors;
  if (i64 slot = slots[me.item]; slot >= 0) {
    const Stored* row = row_at<Stored>(table.values, slot);
    return move_row(to, row, table.vectors, me, [](Stored x) { return widened(x); });
  }
  i64 key = keys[me.item];
  if (is_padding(table, key)) missing = ZEROS;
  NO_UNROLL for (i64 j = me.lane; missing != KEEP && j < table.vectors; j += me.lanes)
    to[j] = missing == ZEROS ? Wide{} : widened(first_vector(table.first, key, j));
}

// A NaN wins, as in np.max; otherwise the first of equals.
ST_FN bool beats(Number value, Number best) { return !(value <= best) && best == best; }

// A team takes a bag's keys in order, so the sums are the CPU's.
KERNEL pool_bags(
    Teams teams, Table table, const i64* keys, const i64* slots, i64 missing, const i64* offsets,
    i64 pooling, const Number* weights, Wide* out, i64* winners) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  i64 start = offsets[me.item], stop = offsets[me.item + 1];
  NO_UNROLL for (i64 j = me.lane; j < table.vectors; j += me.lanes) {
    i64 at = me.item * table.vectors + j;
    Wide result = {};
    double total = 0;
    for (i64 i = start; i < stop; i++) {
      Wide x = {};
      if (slots[i] >= 0) x = widened(row_at<Stored>(table.values, slots[i])[j]);
      else if (is_padding(table, keys[i])) continue;
      else if (missing == INIT) x = widened(first_vector(table.first, keys[i], j));
      Number weight = weights ? weights[i] : 1;
      EACH(v, VECTOR) {
        if (pooling != MAX) {
          result.at[v] += weight * x.at[v];
        } else if (total == 0 || beats(x.at[v], result.at[v])) {
          result.at[v] = x.at[v];
          if (winners) winners[at * VECTOR + v] = i;
        }
      }
      total += weight;
    }
    Number divisor = (Number)total;
    if (pooling == MEAN) EACH(v, VECTOR) result.at[v] = divisor != 0 ? result.at[v] / divisor : 0;
    out[at] = result;
  }
}

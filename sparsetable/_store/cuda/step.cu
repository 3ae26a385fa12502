// A step by one FORMULA, with a team for each distinct key. Its terms have been summed.

enum Formula { SGD, MOMENTUM, ADAGRAD, ROWWISE_ADAGRAD, ADAM, FTRL };

// The number of optimizer states that have an entry for each element.
constexpr int STATES = FORMULA >= ADAM ? 2 : FORMULA == MOMENTUM || FORMULA == ADAGRAD;

struct Rule { double weight_decay, settings[5]; };

// Key i's gradient is row sources[i] of `rows`, or without sources, row i.
struct Sums { const Wide* rows; const i64* sources; };

// A row as it is before the step. If its slot is past the table's size, it does not exist yet.
struct OldRow { i64 key, slot; bool exists; const Wide* gradient; };

ST_FN OldRow old_row(const Table& table, Sums sums, const i64* keys, const i64* slots, i64 i) {
  const Wide* gradient = sums.rows + (sums.sources ? sums.sources[i] : i) * table.vectors;
  return {keys[i], slots[i], slots[i] < table.size, gradient};
}

ST_FN Wide value_of(const Table& table, OldRow row, i64 j) {
  if (row.exists) return widened(row_at<Stored>(table.values, row.slot)[j]);
  return widened(first_vector(table.first, row.key, j));
}

ST_FN Wide state_of(State state, OldRow row, i64 j) {
  if (row.exists) return row_at<Wide>(state.rows, row.slot)[j];
  Wide first;
  EACH(v, VECTOR) first.at[v] = (Number)state.first;
  return first;
}

ST_FN Wide gradient_of(OldRow row, i64 j, Wide w, Number decay) {
  Wide g = row.gradient[j];
  if (decay != 0) EACH(v, VECTOR) g.at[v] = decayed(w.at[v], g.at[v], decay);
  return g;
}

ST_FN Number stepped(const Rule& rule, Number w, Number g, Number* s, Number* t, Number row_rate) {
  Number lr = rule.settings[0], a = rule.settings[1], b = rule.settings[2], c = rule.settings[3];
  switch (FORMULA) {
    case SGD: return sgd(w, g, lr);
    case MOMENTUM: return momentum(w, g, s, lr, a, b != 0);
    case ADAGRAD: return sgd(w, g, adagrad_rate(g * g, s, lr, a));
    case ROWWISE_ADAGRAD: return sgd(w, g, row_rate);
    case ADAM: return adam(w, g, s, t, lr, a, b, c, (Number)rule.settings[4]);
    default: return ftrl(w, g, s, t, lr, a, b, c);
  }
}

// RowwiseAdagrad's rate, for every member. Only the first touches the row's accumulator, `sum`.
ST_FN Number rate_of_row(const Table& table, const Rule& rule, Member me, OldRow row, Number* sum) {
  Number squares = 0, rate = 0;
  NO_UNROLL for (i64 j = me.lane; j < table.vectors; j += me.lanes) {
    Wide g = gradient_of(row, j, value_of(table, row, j), (Number)rule.weight_decay);
    EACH(v, VECTOR) squares += g.at[v] * g.at[v];
  }
  u32 team = ~0U >> (32 - me.lanes) << (threadIdx.x % 32 - me.lane);
  for (int apart = me.lanes / 2; apart; apart /= 2)
    squares += __shfl_xor_sync(team, squares, apart);
  if (!me.lane) {
    State state = table.states[0];
    *sum = row.exists ? *row_at<Number>(state.rows, row.slot) : (Number)state.first;
    Number mean = squares / (Number)(table.vectors * VECTOR);
    rate = adagrad_rate(mean, sum, (Number)rule.settings[0], (Number)rule.settings[1]);
  }
  return __shfl_sync(team, rate, 0, me.lanes);
}

struct Results { Largest value, state; };

template <bool WRITES>
ST_FN Results step_row(const Table& table, const Rule& rule, Member me, OldRow row, u64 step) {
  constexpr bool is_rowwise = FORMULA == ROWWISE_ADAGRAD;
  Number sum = 0, rate = is_rowwise ? rate_of_row(table, rule, me, row, &sum) : 0;
  if (WRITES && is_rowwise && !me.lane) *row_at<Number>(table.states[0].rows, row.slot) = sum;
  Results results;
  note(&results.state, sum);
  u64 source = stream(table.first.seed, row.key, step);
  NO_UNROLL for (i64 j = me.lane; j < table.vectors; j += me.lanes) {
    Wide w = value_of(table, row, j), states[2] = {};
    EACH(k, STATES) states[k] = state_of(table.states[k], row, j);
    Wide g = gradient_of(row, j, w, (Number)rule.weight_decay);
    Stored result;
    EACH(v, VECTOR) {
      Number x = stepped(rule, w.at[v], g.at[v], states[0].at + v, states[1].at + v, rate);
      note(&results.value, x);
      EACH(k, STATES) note(&results.state, states[k].at[v]);
      dither(result.at + v, x, noise(source, (u32)j * VECTOR + v));
    }
    if (!WRITES) continue;
    row_at<Stored>(table.values, row.slot)[j] = result;
    EACH(k, STATES) row_at<Wide>(table.states[k].rows, row.slot)[j] = states[k];
  }
  return results;
}

// Lower `culprit` to the first key whose value would pass `limit`, or whose state would not be
// finite. No row changes.
KERNEL try_step(
    Teams teams, Table table, Sums sums, Rule rule, const i64* keys, const i64* slots,
    double limit, double state_limit, u64* culprit) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  Results got = step_row<false>(table, rule, me, old_row(table, sums, keys, slots, me.item), 0);
  if (got.value.bits > magnitude((Number)limit) || got.state.bits > magnitude((Number)state_limit))
    atomicMin(culprit, (u64)me.item);
}

KERNEL take_step(
    Teams teams, Table table, Sums sums, Rule rule, const i64* keys, const i64* slots, u64 step,
    Bounds* bounds) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  OldRow row = old_row(table, sums, keys, slots, me.item);
  row.exists = true;  // by now
  Results got = step_row<true>(table, rule, me, row, step);
  raise_bound(&bounds->value, got.value);
  raise_bound(&bounds->state, got.state);
}

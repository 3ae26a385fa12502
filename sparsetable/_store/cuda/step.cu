// A step by one FORMULA, with a team for each distinct key.

enum Formula { SGD, MOMENTUM, ADAGRAD, ROWWISE_ADAGRAD, ADAM, FTRL };

// The number of optimizer states that have an entry for each element.
constexpr int STATES = FORMULA >= ADAM ? 2 : FORMULA == MOMENTUM || FORMULA == ADAGRAD;

struct Rule { double weight_decay, settings[5]; };

// A row as it is before the step. If its slot is past the table's size, it does not exist yet.
struct OldRow { i64 key, slot; bool exists; };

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

ST_FN Wide gradient_of(const Terms& terms, i64 group, i64 j, Wide w, Number decay) {
  Wide g = sum_group(terms, group, j);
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

ST_FN bool is_finite(Number x) { return x - x == 0; }

// RowwiseAdagrad's rate, for every member. Only the first touches the row's accumulator, `sum`.
ST_FN Number rate_of_row(
    const Table& table, const Terms& terms, const Rule& rule, Member me, OldRow row, Number* sum) {
  Number squares = 0, rate = 0;
  NO_UNROLL for (i64 j = me.lane; j < table.vectors; j += me.lanes) {
    Wide g = gradient_of(terms, me.item, j, value_of(table, row, j), (Number)rule.weight_decay);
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

// Returns whether this member's results are finite, and its values within `limit`.
template <bool WRITES>
ST_FN bool step_row(
    const Table& table, const Terms& terms, const Rule& rule, Member me, OldRow row, u64 step,
    Number limit) {
  constexpr bool is_rowwise = FORMULA == ROWWISE_ADAGRAD;
  Number sum = 0, rate = is_rowwise ? rate_of_row(table, terms, rule, me, row, &sum) : 0;
  if (WRITES && is_rowwise && !me.lane) *row_at<Number>(table.states[0].rows, row.slot) = sum;
  bool fits = is_finite(sum);
  u64 source = stream(table.first.seed, row.key, step);
  NO_UNROLL for (i64 j = me.lane; j < table.vectors; j += me.lanes) {
    Wide w = value_of(table, row, j), states[2] = {};
    EACH(k, STATES) states[k] = state_of(table.states[k], row, j);
    Wide g = gradient_of(terms, me.item, j, w, (Number)rule.weight_decay);
    Stored result;
    EACH(v, VECTOR) {
      Number *s = states[0].at + v, *t = states[1].at + v;
      Number x = stepped(rule, w.at[v], g.at[v], s, t, rate);
      fits &= fabs(x) <= limit && is_finite(*s) && is_finite(*t);
      dither(result.at + v, x, noise(source, (u32)j * VECTOR + v));
    }
    if (!WRITES) continue;
    row_at<Stored>(table.values, row.slot)[j] = result;
    EACH(k, STATES) row_at<Wide>(table.states[k].rows, row.slot)[j] = states[k];
  }
  return fits;
}

// Lower `culprit` to the first group that the step would take past `limit`. No row changes.
KERNEL try_step(
    Teams teams, Table table, Terms terms, Rule rule, const i64* keys, const i64* slots,
    double limit, u64* culprit) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  OldRow row = {keys[me.item], slots[me.item], slots[me.item] < table.size};
  bool fits = step_row<false>(table, terms, rule, me, row, 0, (Number)limit);
  if (!fits) atomicMin(culprit, (u64)me.item);
}

// Every row exists by now.
KERNEL take_step(
    Teams teams, Table table, Terms terms, Rule rule, const i64* keys, const i64* slots, u64 step) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  step_row<true>(table, terms, rule, me, {keys[me.item], slots[me.item], true}, step, 0);
}

// Copying rows of any type, WORDS of WORD at a time.

typedef Pack<WORD, WORDS> Unit;

// Item i is row index[i], or without an index, row start + i.
struct Operand { Rows rows; i64 height; const i64* index; i64 start; };

ST_FN Unit* row_of(Operand operand, i64 i) {
  i64 row = operand.index ? operand.index[i] : operand.start + i;
  return (u64)row < (u64)operand.height ? row_at<Unit>(operand.rows, row) : nullptr;
}

// A row that is out of range is skipped, or as a source may stand for zeros.
KERNEL copy_rows(Teams teams, Operand target, Operand source, i64 units, i64 absent_is_zero) {
  Member me = member_of(teams);
  if (me.is_idle) return;
  Unit *to = row_of(target, me.item), *from = row_of(source, me.item);
  if (to && from) move_row(to, from, units, me, [](Unit unit) { return unit; });
  else if (to && absent_is_zero)
    NO_UNROLL for (i64 j = me.lane; j < units; j += me.lanes) to[j] = Unit{};
}

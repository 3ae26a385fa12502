// Kernels with a thread for each key: the index, grouping a batch, and usage.

ST_FN u64 home(i64 key, u64 seed, u64 size) { return __umul64hi(mix(key ^ seed), size); }
ST_FN u64 after(u64 place, u64 size) { return place + 1 == size ? 0 : place + 1; }

// ---- The index. An entry's slot, not its key, says whether it is free, so no key is reserved.

constexpr i64 EMPTY = -1;  // any other negative slot is an erased entry, which a search goes past

struct alignas(16) Entry { i64 key, slot; };
struct Index { Entry* entries; u64 size, seed; };

// The key's entry, or the empty one at which its search ends.
ST_FN Entry* search(Index index, i64 key, i64* slot) {
  for (u64 place = home(key, index.seed, index.size);; place = after(place, index.size)) {
    Entry entry = index.entries[place];
    *slot = entry.slot;
    if (entry.slot == EMPTY || (entry.key == key && entry.slot >= 0)) return index.entries + place;
  }
}

// The keys are distinct and absent, so this compares no keys.
ST_FN void insert_key(Index index, i64 key, i64 slot) {
  for (u64 place = home(key, index.seed, index.size);; place = after(place, index.size)) {
    Entry* entry = index.entries + place;
    i64 seen = entry->slot;
    if (seen < 0 && atomicCAS((u64*)&entry->slot, (u64)seen, (u64)slot) == (u64)seen) {
      entry->key = key;
      return;
    }
  }
}

KERNEL find_keys(i64 n, Index index, const i64* keys, i64* slots) {
  i64 i = thread_number(), slot;
  if (i >= n) return;
  search(index, keys[i], &slot);
  slots[i] = slot;
}

KERNEL index_keys(i64 n, Index index, const i64* keys) {
  i64 i = thread_number();
  if (i < n) insert_key(index, keys[i], i);
}

// Give distinct keys, which the index has, other slots. One that is to get EMPTY is left out.
KERNEL redirect(i64 n, Index index, const i64* keys, const i64* slots) {
  i64 i = thread_number(), slot;
  if (i >= n || slots[i] == EMPTY) return;
  Entry* entry = search(index, keys[i], &slot);
  if (slot != EMPTY) entry->slot = slots[i];
}

// ---- Recording a write of distinct keys. Slots from `size` on are new.

struct Bookkeeping { i64* keys; u64* usage; u8* changed; i64 size; u64 now, max_count; };

KERNEL note_writes(
    i64 n, Index index, Bookkeeping columns, const i64* keys, const i64* slots,
    const i64* counts) {
  i64 i = thread_number();
  if (i >= n) return;
  i64 slot = slots[i];
  bool is_new = slot >= columns.size;
  if (is_new) insert_key(index, columns.keys[slot] = keys[i], slot);
  if (columns.changed) columns.changed[slot] = 0xFF;
  if (columns.usage) {
    u64 count = (is_new ? 0 : columns.usage[slot] & columns.max_count) + counts[i];
    columns.usage[slot] = columns.now | (count < columns.max_count ? count : columns.max_count);
  }
}

// A row is low if (its usage rotated right by `bits`, key * scramble) <= (rank, tie_break).
struct Ranking { const u64* usage; const u64* keys; u64 bits, rank; i64 tie_break; u64 scramble; };

KERNEL mark_ranked(i64 n, Ranking by, bool* is_low) {
  i64 i = thread_number();
  if (i >= n) return;
  u64 rank = by.usage[i] >> by.bits | by.usage[i] << (-by.bits & 63);
  is_low[i] =
      rank < by.rank || (rank == by.rank && (i64)(by.keys[i] * by.scramble) <= by.tie_break);
}

// ---- Grouping a batch. `firsts` is a hash table that ends up with each key's first position.

constexpr u32 NO_POSITION = ~0U;

KERNEL note_firsts(i64 n, const i64* keys, u32* firsts, u64 size, u64 seed, u32* places) {
  i64 i = thread_number();
  if (i >= n) return;
  i64 key = keys[i];
  for (u64 place = home(key, seed, size);; place = after(place, size)) {
    // A plain read spares a hot key most atomics. If stale, it is a later position of that key.
    u32 first = firsts[place];
    if (first == NO_POSITION) first = atomicCAS(firsts + place, NO_POSITION, (u32)i);
    if (first != NO_POSITION && keys[first] != key) continue;
    if (first != NO_POSITION && i < first) atomicMin(firsts + place, (u32)i);
    places[i] = (u32)place;
    return;
  }
}

KERNEL mark_firsts(i64 n, const u32* firsts, const u32* places, bool* is_first) {
  i64 i = thread_number();
  if (i < n) is_first[i] = firsts[places[i]] == i;
}

// `ranks` is the running sum of is_first.
KERNEL number_groups(
    i64 n, const i64* keys, const u32* firsts, const u32* places, const int* ranks, int* numbers,
    i64* distinct) {
  i64 i = thread_number();
  if (i >= n) return;
  u32 first = firsts[places[i]];
  numbers[i] = ranks[first] - 1;
  if (first == i) distinct[ranks[first] - 1] = keys[i];
}

KERNEL find_starts(i64 n, const i64* order, const int* numbers, const bool* is_first, i64* starts) {
  i64 i = thread_number();
  if (i < n && is_first[order[i]]) starts[numbers[order[i]]] = i;
}

// Pack the values that are kept, or without values their positions. `ranks` is the running count.
KERNEL pack(i64 n, const bool* is_kept, const i64* ranks, const i64* values, i64* packed) {
  i64 i = thread_number();
  if (i < n && is_kept[i]) packed[ranks[i] - 1] = values ? values[i] : i;
}

// Abseil's hash map, searched in a loop that prefetches.
#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cstdint>

using Map = absl::flat_hash_map<int64_t, int64_t>;

extern "C" Map* make(const int64_t* keys, int64_t n) {
  Map* map = new Map(n);
  for (int64_t i = 0; i < n; i++) map->emplace(keys[i], i);
  return map;
}

extern "C" void destroy(Map* map) { delete map; }

extern "C" void find(const Map* map, const int64_t* keys, int64_t n, int64_t* slots, int64_t ahead,
                     int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < n; i++) {
    map->prefetch(keys[std::min(i + ahead, n - 1)]);
    auto entry = map->find(keys[i]);
    slots[i] = entry == map->end() ? -1 : entry->second;
  }
}

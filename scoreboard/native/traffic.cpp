// Only the memory traffic of a table's calls: no hashing, no search, no grouping and no checks.
#include <algorithm>
#include <cstdint>

typedef float Line __attribute__((vector_size(64), aligned(4)));

// Calls visit(i) for each position, `ahead` positions after ask(i) has prefetched for it.
template <class Ask, class Visit>
void each(int64_t n, int64_t ahead, int64_t threads, Ask ask, Visit visit) {
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < n; i++) {
    ask(std::min(i + ahead, n - 1));
    visit(i);
  }
}

// Copies a row of some `lines` for each of `rows`.
extern "C" void gather(const Line* values, int64_t lines, const int64_t* rows, int64_t n, Line* out,
                       int64_t ahead, int64_t threads) {
  auto ask = [=](int64_t i) {
    for (int64_t j = 0; j < lines; j++) __builtin_prefetch(values + rows[i] * lines + j, 0, 2);
  };
  each(n, ahead / lines, threads, ask, [=](int64_t i) {
    for (int64_t j = 0; j < lines; j++) out[i * lines + j] = values[rows[i] * lines + j];
  });
}

// Reads a word of one line for each of `rows`, as a search of the index does.
extern "C" void probe(const int64_t* buckets, const int64_t* rows, int64_t n, int64_t* out,
                      int64_t ahead, int64_t threads) {
  auto bucket = [=](int64_t i) { return buckets + uint32_t(rows[i]) / 3 * 8; };
  auto ask = [=](int64_t i) { __builtin_prefetch(bucket(i)); };
  each(n, ahead, threads, ask, [=](int64_t i) { out[i] = *bucket(i); });
}

// Changes each row by its gradient, with its usage and its one number of state.
extern "C" void update(Line* values, int64_t lines, int64_t* usage, float* state,
                       const int64_t* rows, int64_t n, const Line* grad, int64_t ahead,
                       int64_t threads) {
  auto ask = [=](int64_t i) {
    for (int64_t j = 0; j < lines; j++) __builtin_prefetch(values + rows[i] * lines + j, 0, 2);
    __builtin_prefetch(usage + rows[i], 0, 2);
    __builtin_prefetch(state + rows[i], 0, 2);
  };
  each(n, ahead / (lines + 2), threads, ask, [=](int64_t i) {
    for (int64_t j = 0; j < lines; j++) values[rows[i] * lines + j] -= grad[i * lines + j];
    usage[rows[i]] += 1, state[rows[i]] += 1;
  });
}

// Embedding, and the check that makes ids safe to use as addresses.

// Bad ids become 0. The note gets the number of this check, and one of them.
KERNEL note_bad_ids(const int64* ids, int64* safe, int64* note, int64 size, int64 first, int64 limit, int64 ignore,
                    int64 number) {
  int64 at = thread_index();
  if (at >= size) return;
  int64 id = safe[at] = ids[at];
  if ((id >= first && id < limit) || id == ignore) return;
  note[0] = number;
  note[1] = id;
  safe[at] = 0;
}

KERNEL lookup(const real* table, const int64* ids, real* y, int64 size, int width) {
  int64 at = thread_index() * PACK;
  if (at < size) store(y + at, load(table + ids[at / width] * width + at % width));
}

// The backward pass touches only the rows of the ids that occur. Each of those has an owner: any one of the tokens
// with that id. If there are fewer tokens than ids, `sums` has a row for each token, and an id uses its owner's.
KERNEL choose_owners(const int64* ids, int64* owners, int64 tokens) {
  int64 token = thread_index();
  if (token < tokens) owners[ids[token]] = token;
}

#define OWN_SUM                                                   \
  int64 at = thread_index(), token = at / width;                  \
  if (at >= size) return;                                         \
  int64 id = ids[token], owner = owners[id], column = at % width; \
  double* sum = sums + (by_owner ? owner : id) * width + column

KERNEL clear_sums(const int64* ids, const int64* owners, double* sums, int64 size, int width, int by_owner) {
  OWN_SUM;
  if (owner == token) *sum = 0;
}

// Atomics add in any order. In float64 the order moves only bits far below those that are kept.
KERNEL add_rows(const int64* ids, const int64* owners, double* sums, int64 size, int width, int by_owner,
                const real* grad) {
  OWN_SUM;
  atomicAdd(sum, (double)to_float(grad[at]));
}

KERNEL add_sums(const int64* ids, const int64* owners, double* sums, int64 size, int width, int by_owner, real* table) {
  OWN_SUM;
  if (owner == token) table[id * width + column] = to_real((float)(*sum + to_float(table[id * width + column])));
}

// Attention over the KV cache. The positions are read on the device, so one launch serves any step of a CUDA graph.
// The grid is (time, query heads, batch). q, k and v are (batch, heads, time, size), and contiguous along `size`.

#define OWN_ROW(name, head) (name + blockIdx.z * name##_batch + (head) * name##_head + blockIdx.x * name##_time)

// `group` query heads share a head of the cache. A block is cut into teams of `lanes` threads. A team takes one key at
// a time, a pack a thread, and keeps a running softmax. At the end the teams' results are merged.
// The token at position t lies in slot t % capacity, and a query sees the last `window` tokens.
// With no `y`, it only stores: a pass of several tokens needs that done first.
KERNEL store_and_attend(const real* q, int64 q_batch, int64 q_head, int64 q_time,
                        const real* k, int64 k_batch, int64 k_head, int64 k_time,
                        const real* v, int64 v_batch, int64 v_head, int64 v_time,
                        real* keys, real* values, const int64* positions, real* y,
                        int capacity, int window, int size, int group, int lanes, float scale) {
  __shared__ float results[1024 * PACK];
  int head = blockIdx.y, team = threadIdx.x / lanes, teams = blockDim.x / lanes, at = threadIdx.x % lanes * PACK;
  int position = (int)positions[blockIdx.z * gridDim.x + blockIdx.x];  // -1 for padding
  bool working = at < size;
  int64 first = ((int64)blockIdx.z * (gridDim.y / group) + head / group) * capacity * size;
  keys += first;
  values += first;
  k = OWN_ROW(k, head / group);
  v = OWN_ROW(v, head / group);
  bool stores = !y || gridDim.x == 1;
  if (stores && position >= 0 && head % group == 0 && team == 0 && working) {
    store(keys + position % capacity * size + at, load(k + at));
    store(values + position % capacity * size + at, load(v + at));
  }
  if (!y) return;

  Pack query = working ? load(OWN_ROW(q, head) + at) : filled(0), result = filled(0);
  float peak = -3.4e38f, mass = 0;
  for (int base = position < window ? 0 : position + 1 - window; base <= position; base += teams) {
    int t = base + team;
    Pack key = filled(0), value = filled(0);
    if (working && t <= position) {  // the token's own may not have reached the cache yet
      key = load(t == position ? k + at : keys + t % capacity * size + at);
      value = load(t == position ? v + at : values + t % capacity * size + at);
    }
    float score = 0;
    EACH(i) score += query[i] * key[i];
    score = warp_reduce(score, Sum(), lanes) * scale;
    if (t <= position) {
      float new_peak = fmaxf(peak, score), shrink = __expf(peak - new_peak), weight = __expf(score - new_peak);
      mass = mass * shrink + weight;
      EACH(i) result[i] = result[i] * shrink + weight * value[i];
      peak = new_peak;
    }
  }

  float share = __expf(peak - block_reduce(peak, Max(), MINUS_INFINITY));
  mass = block_reduce(at == 0 ? mass * share : 0.0f, Sum(), 0.0f);
  EACH(i) results[threadIdx.x * PACK + i] = result[i] * share;
  __syncthreads();
  y += (((int64)blockIdx.z * gridDim.x + blockIdx.x) * gridDim.y + head) * size;  // (batch, time, heads, size)
  for (int d = threadIdx.x; d < size; d += blockDim.x) {
    float sum = 0;
    for (int each = 0; each < teams; each++) sum += results[each * lanes * PACK + d];
    y[d] = to_real(position < 0 ? 0.0f : sum / mass);
  }
}

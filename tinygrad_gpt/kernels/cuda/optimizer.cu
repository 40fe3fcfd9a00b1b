// Clipping and counting a step, over all parameters in one launch each. A table lists the tensors, and each block finds
// in it the chunk of one tensor that is its own.

constexpr int CHUNK = 8192;  // as in optimizer.py

struct Entry {  // a row of the table
  int64 first_block, size;
  real* values;
};

__device__ inline int own_index(const int64* table, int count) {
  const Entry* entries = (const Entry*)table;
  int low = 0, high = count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (entries[middle].first_block <= blockIdx.x) low = middle;
    else high = middle;
  }
  return low;
}

#define EACH_OF_CHUNK(at, entry)                                                                              \
  for (int64 start = (blockIdx.x - entry.first_block) * CHUNK, at = start + threadIdx.x,                      \
             stop = start + CHUNK < entry.size ? start + CHUNK : entry.size; at < stop; at += blockDim.x)

// In float64, since the squares of large float32 values overflow.
KERNEL sum_squares(const int64* table, int count, double* partial) {
  Entry entry = ((const Entry*)table)[own_index(table, count)];
  double sum = 0;
#pragma unroll 8
  EACH_OF_CHUNK(at, entry) {
    double value = to_float(entry.values[at]);
    sum += value * value;
  }
  sum = block_reduce(sum, Sum(), 0.0);
  if (threadIdx.x == 0) partial[blockIdx.x] = sum;
}

KERNEL root_of_sum(const double* partial, int count, double* out) {
  double sum = 0;
  for (int at = threadIdx.x; at < count; at += blockDim.x) sum += partial[at];
  sum = block_reduce(sum, Sum(), 0.0);
  if (threadIdx.x == 0) *out = sqrt(sum);
}

KERNEL scale_all(const int64* table, int count, const double* factor) {
  double by = *factor;
  if (by == 1) return;
  Entry entry = ((const Entry*)table)[own_index(table, count)];
  EACH_OF_CHUNK(at, entry) entry.values[at] = to_real((float)(to_float(entry.values[at]) * by));
}

KERNEL count_step(const int64* table, int count, const bool* skip) {
  int64 index = thread_index();
  if (index < count && !(skip && *skip)) ++*(int64*)((const Entry*)table)[index].values;
}

// What all the kernels share. The launcher puts this before each .cu file, and defines:
//   BFLOAT16  if arrays of `real` hold bfloat16 and not float32. Arithmetic is float32 either way.
//   PACK      how many elements a thread moves at once: 16 bytes' worth, or 1 where a width is not a multiple of that.

#ifdef BFLOAT16
#include <cuda_bf16.h>
typedef __nv_bfloat16 real;
__device__ inline float to_float(real x) { return __bfloat162float(x); }
__device__ inline real to_real(float x) { return __float2bfloat16(x); }
#else
typedef float real;
__device__ inline real to_real(float x) { return x; }
#endif
__device__ inline float to_float(float x) { return x; }

typedef signed char int8;
typedef long long int64;  // for offsets: the logits of a large batch pass 2^31 elements

#define KERNEL extern "C" __global__ void
#define EACH(i) _Pragma("unroll") for (int i = 0; i < PACK; i++)
#define MINUS_INFINITY __uint_as_float(0xff800000u)

constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ inline int64 thread_index() { return (int64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int64 warp_index() { return thread_index() / 32; }
__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int64 least(int64 a, int64 b) { return a < b ? a : b; }

// The same bits as another type.
template <class To, class From> __device__ To view(From value) {
  union { From from; To to; } both = {value};
  return both.to;
}

// PACK neighbouring elements, widened.
struct Pack {
  float values[PACK];
  __device__ float& operator[](int i) { return values[i]; }
};

template <class T, int COUNT = PACK> struct alignas(sizeof(T) * COUNT) Stored { T values[COUNT]; };

__device__ inline Pack load(const real* from) {
  Stored<real> stored = *(const Stored<real>*)from;
  Pack pack;
  EACH(i) pack[i] = to_float(stored.values[i]);
  return pack;
}

__device__ inline Pack filled(float value) {
  Pack pack;
  EACH(i) pack[i] = value;
  return pack;
}

__device__ inline void store(real* to, Pack pack) {
  Stored<real> stored;
  EACH(i) stored.values[i] = to_real(pack[i]);
  *(Stored<real>*)to = stored;
}

struct Sum { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };
struct Max { template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; } };
struct MaxOrNaN { template <class T> __device__ T operator()(T a, T b) const { return a > b || a != a ? a : b; } };

// A sum of floats that is nearly as good as one in double, which most cards add 32 or 64 times as slowly. What each addition
// rounds away is found exactly (Knuth's two-sum) and kept apart. Only what might overflow goes to a double.
struct FloatSum {
  float rounded = 0, lost = 0;
  double large = 0;

  __device__ void add(float x) {
    if (fabsf(x) < 1e30f) {
      float sum = rounded + x, taken = sum - rounded;
      lost += (rounded - (sum - taken)) + (x - taken);
      rounded = sum;
    } else large += x;
  }

  __device__ double total() const { return large + rounded + lost; }
};

// Every thread gets the result, over its group of `lanes` neighbours. The whole warp must call it.
template <class T, class Combine> __device__ T warp_reduce(T value, Combine combine, int lanes = 32) {
  for (int distance = lanes / 2; distance; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// Every thread gets the result. The whole block must call it. `neutral` is what changes no result.
template <class T, class Combine> __device__ T block_reduce(T value, Combine combine, T neutral) {
  __shared__ T of_warp[32];
  value = warp_reduce(value, combine);
  if (lane() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = warp_reduce(lane() < blockDim.x / 32 ? of_warp[lane()] : neutral, combine);
  __syncthreads();  // the next call writes `of_warp` again
  return value;
}

// CUDA's words, in plain C++. It goes before a kernel's source. The threads themselves are in scheduler.cpp.
#pragma once

#define __global__
#define __device__
#define __shared__ static  // one block runs at a time

struct Index { unsigned x, y, z; };

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void exchange_in_warp(void* value, int bytes, int source_lane);

float expf(float), logf(float), sqrtf(float), erff(float), fabsf(float), fminf(float, float), fmaxf(float, float);
float fmaf(float, float, float), tanhf(float), sinf(float), cosf(float), powf(float, float);
double fabs(double), sqrt(double), pow(double, double);
}

#define __expf expf
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
template <class T> T atomicAdd(T* to, T value) { T old = *to; *to += value; return old; }

template <class T> T __shfl_xor_sync(unsigned, T value, int mask) {
  exchange_in_warp(&value, sizeof value, threadIdx.x % 32 ^ mask);
  return value;
}

template <class T> T __shfl_up_sync(unsigned, T value, int distance) {
  int lane = threadIdx.x % 32;
  exchange_in_warp(&value, sizeof value, lane < distance ? lane : lane - distance);
  return value;
}

// A kernel library has no variables but its shared memory, so that is what lies between these two marks of the linker.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

template <class... Parameters> struct Call {  // in braces, the arguments are worked out from left to right
  Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
};

template <class... Parameters> void call(void (*kernel)(Parameters...), void** arguments) {
  Call<Parameters...>{kernel, *(Parameters*)*arguments++...};
}

template <class... Parameters> void list_sizes(void (*)(Parameters...), int* sizes) {
  ((*sizes++ = sizeof(Parameters)), ...);
}

extern "C" void poison_shared_memory() { __builtin_memset(__bss_start, 0xff, _end - __bss_start); }  // NaN, or -1

#define EXPORT(kernel)                                                             \
  extern "C" void run_##kernel(void** arguments) { call(kernel, arguments); }      \
  extern "C" void sizes_of_##kernel(int* sizes) { list_sizes(kernel, sizes); }

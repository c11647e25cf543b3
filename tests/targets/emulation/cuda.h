// As much of CUDA and of Slang's prelude for it as Slang's output uses.

#include "vectors.h"
#include "workgroups.h"

#define __device__
#define __global__
#define __constant__
#define __shared__ static
#define __align__(bytes) alignas(bytes)
#define threadIdx emulation::local
#define blockIdx emulation::group
#define blockDim emulation::size
#define __syncthreads emulation::barrier
#define __shfl_xor_sync(mask, x, distance) emulation::shuffle(x, distance)
#define __ldg(place) (*(place))
#define SLANG_INFINITY __builtin_inff()
#define slang_bit_cast same_bits

typedef long long longlong;
typedef unsigned long long ulonglong;
VECTORS(double) VECTORS(longlong) VECTORS(ulonglong)

#define MAKERS(T) MAKER(T##2) MAKER(T##3) MAKER(T##4)
#define MAKER(V) template <class... Parts> V make_##V(Parts... parts) { return V(parts...); }
MAKERS(bool) MAKERS(int) MAKERS(uint) MAKERS(float) MAKERS(double) MAKERS(longlong)
MAKERS(ulonglong)

// Outside an array, a CUDA kernel does not read zeros: it may end the process's whole context.
template <class T> T& checked(T* data, size_t index, size_t count)
{
    if (index >= count) emulation::fault = emulation::OUT_OF_BOUNDS, index = 0;
    return data[index];
}

template <class T, size_t N> struct FixedArray
{
    T elements[N];
    T& operator[](size_t i) { return checked(elements, i, N); }
    const T& operator[](size_t i) const { return checked(elements, i, N); }
};

template <class T> struct RWStructuredBuffer
{
    T* data;
    size_t bytes;
    T& operator[](size_t i) const { return checked(data, i, bytes / sizeof(T)); }
};

template <class T> T _slang_select(bool condition, T yes, T no) { return condition ? yes : no; }
GENERIC _slang_vector_get_element(vec<T, N> x, int i) { return x[i]; }
GENERIC _slang_vector_get_element_ptr(vec<T, N>* x, int i) { return &(*x)[i]; }
GENERIC _slang_vector_get_element_ptr(const vec<T, N>* x, int i) { return &x->x + i; }

#define F32_asuint same_bits<uint, float>
#define F32_asint same_bits<int, float>
#define U32_asfloat same_bits<float, uint>
#define I32_asfloat same_bits<float, int>

#define FUNCTION(name, builtin)                                                  \
    template <class... T> float F32_##name(T... x) { return builtin##f(x...); }  \
    template <class... T> double F64_##name(T... x) { return builtin(x...); }
#define SAME(name) FUNCTION(name, __builtin_##name)
SAME(exp) SAME(exp2) SAME(log) SAME(sqrt) SAME(floor) SAME(trunc) SAME(fma) SAME(sin) SAME(cos)
SAME(tanh) SAME(round)
FUNCTION(abs, __builtin_fabs) FUNCTION(min, __builtin_fmin) FUNCTION(max, __builtin_fmax)
inline float F32_rsqrt(float x) { return 1 / F32_sqrt(x); }
#define F32_isnan __builtin_isnan
#define F64_isnan __builtin_isnan
#define F32_isinf __builtin_isinf
#define F32_isfinite __builtin_isfinite

#define INTEGERS(Name, T)                                   \
    inline T Name##_min(T a, T b) { return a < b ? a : b; } \
    inline T Name##_max(T a, T b) { return a > b ? a : b; } \
    inline T Name##_abs(T a) { return a < 0 ? -a : a; }
INTEGERS(I32, int) INTEGERS(U32, uint) INTEGERS(I64, longlong) INTEGERS(U64, ulonglong)

#define ATOMIC(Name, result)                       \
    inline uint atomic##Name(uint* place, uint b)  \
    {                                              \
        uint a = *place;                           \
        *place = result;                           \
        return a;                                  \
    }
ATOMIC(Add, a + b) ATOMIC(And, a & b) ATOMIC(Or, a | b) ATOMIC(Max, U32_max(a, b))
ATOMIC(Min, U32_min(a, b))

// In place of the two functions that codegen/formats.slang writes in PTX.
inline float anygpu_from_half(ushort bits) { return same_bits<_Float16>(bits); }
inline uint anygpu_to_half(float x) { return same_bits<ushort>(_Float16(x)); }

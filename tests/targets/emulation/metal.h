// As much of Metal's library as Slang's output uses, after the Metal Shading Language's rules.

#include "vectors.h"
#include "workgroups.h"

#define device
#define thread
#define threadgroup
#define constant const

typedef _Float16 half;
VECTORS(half) VECTORS(long) VECTORS(ulong)

template <class T, int N> struct array
{
    T elements[N];
    T& operator[](size_t i) { return elements[i]; }
    const T& operator[](size_t i) const { return elements[i]; }
};

using packed_uint2 = uint2; using packed_uint4 = uint4;
using packed_int2 = int2; using packed_int4 = int4;
using packed_float2 = float2; using packed_float3 = float3; using packed_float4 = float4;
using packed_half2 = half2; using packed_half4 = half4;

#define as_type same_bits

// Overloads, as in Metal, so that a literal of another type is taken beside a variable.
#define SELECT(T) inline T select(T no, T yes, bool condition) { return condition ? yes : no; }
SELECT(bool) SELECT(char) SELECT(uchar) SELECT(short) SELECT(ushort) SELECT(int) SELECT(uint)
SELECT(long) SELECT(ulong) SELECT(half) SELECT(float)

template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }
template <class T> T clamp(T x, T low, T high) { return min(max(x, low), high); }
GENERIC min(vec<T, N> a, vec<T, N> b) EACH(T, min(a[i], b[i]))
GENERIC max(vec<T, N> a, vec<T, N> b) EACH(T, max(a[i], b[i]))
GENERIC select(vec<T, N> no, vec<T, N> yes, vec<bool, N> condition)
    EACH(T, condition[i] ? yes[i] : no[i])

GENERIC dot(vec<T, N> a, vec<T, N> b)
{
    T sum = 0;
    for (int i = 0; i < N; i++) sum += a[i] * b[i];
    return sum;
}

#define FUNCTION(name)                                               \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    GENERIC name(vec<T, N> x) EACH(T, name(x[i]))
FUNCTION(exp) FUNCTION(exp2) FUNCTION(log) FUNCTION(sqrt) FUNCTION(floor) FUNCTION(trunc)
FUNCTION(rint) FUNCTION(sin) FUNCTION(cos) FUNCTION(tanh)

inline float abs(float x) { return __builtin_fabsf(x); }
inline int abs(int x) { return x < 0 ? -x : x; }
inline long abs(long x) { return x < 0 ? -x : x; }
inline uint clz(uint x) { return x ? __builtin_clz(x) : 32; }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
GENERIC fma(vec<T, N> a, vec<T, N> b, vec<T, N> c) EACH(T, fma(a[i], b[i], c[i]))
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }

struct mem_flags { enum { mem_device, mem_threadgroup, mem_texture, mem_threadgroup_imageblock }; };
inline void threadgroup_barrier(int) { emulation::barrier(); }

enum memory_order { memory_order_relaxed };
template <class T> struct atomic { using Value = T; T value; };
using atomic_int = atomic<int>; using atomic_uint = atomic<uint>;
#define ATOMIC(name, result)                                                                     \
    template <class T>                                                                           \
    T atomic_fetch_##name##_explicit(atomic<T>* place, typename atomic<T>::Value b, memory_order) \
    {                                                                                            \
        T a = place->value;                                                                      \
        place->value = result;                                                                   \
        return a;                                                                                \
    }
ATOMIC(add, a + b) ATOMIC(and, a & b) ATOMIC(or, a | b) ATOMIC(max, max(a, b))
ATOMIC(min, min(a, b))

// What the attributes of the kernel's parameters stand for.
struct buffer
{
    int index;
    explicit buffer(int index) : index(index) {}
    template <class T> operator T*() { return (T*)emulation::bindings[index].data; }
};
#define thread_position_in_threadgroup emulation::local
#define threadgroup_position_in_grid emulation::group
#define thread_position_in_grid emulation::group * emulation::size + emulation::local

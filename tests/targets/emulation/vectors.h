// The scalars and vectors that Metal and CUDA have in common. No vector converts implicitly.

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef unsigned long size_t;

template <class T, int N> struct members;
template <class T> struct alignas(2 * sizeof(T)) members<T, 2> { T x, y; };
template <class T> struct members<T, 3> { T x, y, z; };
template <class T> struct alignas(4 * sizeof(T)) members<T, 4> { T x, y, z, w; };

template <class T, int N> struct vec : members<T, N>
{
    vec() = default;

    template <class... Parts> explicit vec(Parts... parts)
    {
        int count = 0;
        (append(count, parts), ...);
        if (count == 1) for (int i = 1; i < N; i++) (*this)[i] = this->x;
    }

    T& operator[](int i) { return reinterpret_cast<T*>(this)[i]; }
    T operator[](int i) const { return reinterpret_cast<const T*>(this)[i]; }
    template <int... I> auto swizzle() const { return vec<T, sizeof...(I)>((*this)[I]...); }

private:
    template <class U> void append(int& count, U part) { (*this)[count++] = T(part); }
    template <class U, int M> void append(int& count, vec<U, M> part)
    {
        for (int i = 0; i < M; i++) append(count, part[i]);
    }
};

#define EACH(Result, expression)                            \
    {                                                       \
        vec<Result, N> result;                              \
        for (int i = 0; i < N; i++) result[i] = expression; \
        return result;                                      \
    }
#define GENERIC template <class T, int N> auto
#define UNARY(op) GENERIC operator op(vec<T, N> a) EACH(T, op a[i])
#define BINARY(Result, op) GENERIC operator op(vec<T, N> a, vec<T, N> b) EACH(Result, a[i] op b[i])

UNARY(-) UNARY(~) UNARY(!)
BINARY(T, +) BINARY(T, -) BINARY(T, *) BINARY(T, /) BINARY(T, %) BINARY(T, &) BINARY(T, |)
BINARY(T, ^) BINARY(T, <<) BINARY(T, >>) BINARY(bool, ==) BINARY(bool, !=) BINARY(bool, <)
BINARY(bool, <=) BINARY(bool, >) BINARY(bool, >=)

#define VECTORS(T) using T##2 = vec<T, 2>; using T##3 = vec<T, 3>; using T##4 = vec<T, 4>;
VECTORS(bool) VECTORS(int) VECTORS(uint) VECTORS(float) VECTORS(short) VECTORS(ushort)
VECTORS(char) VECTORS(uchar)

template <class To, class From> To same_bits(From x) { return __builtin_bit_cast(To, x); }

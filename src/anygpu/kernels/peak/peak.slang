// CHAINS independent sums, each of which takes TERMS products in every one of `turns` turns.

StructuredBuffer<float> seed;
RWStructuredBuffer<float> sink;
uniform int turns;

[numthreads(THREADS, 1, 1)]
void calculate(uint3 id: SV_DispatchThreadID)
{
#ifdef MATRIX_M
    // The lane's number keeps the operands from being constants.
    MatrixA a = MatrixA(OPERAND(seed[0]));
    MatrixB b = MatrixB(OPERAND(seed[0]));
    a[0] = OPERAND(LANE & 1);
    MatrixC sums[CHAINS];
    [unroll] for (int i = 0; i < CHAINS; i++) sums[i] = MatrixC(ACCUMULATOR(i));
#define ADD_PRODUCT(sum) sum = multiply_add(a, b, sum)
#define ADD_UP(sum) for (int j = 0; j < MatrixC.GetLength(); j++) total += float(sum[j])
#else
    float a = seed[0], b = float(id.x), sums[CHAINS];
    [unroll] for (int i = 0; i < CHAINS; i++) sums[i] = i;
#define ADD_PRODUCT(sum) sum = mad(sum, a, b)
#define ADD_UP(sum) total += sum
#endif

    [loop] for (int turn = 0; turn < turns; turn++)
        [unroll] for (int term = 0; term < TERMS; term++)
            [unroll] for (int i = 0; i < CHAINS; i++) ADD_PRODUCT(sums[i]);

    float total = 0;
    [unroll] for (int i = 0; i < CHAINS; i++) ADD_UP(sums[i]);
    sink[id.x] = total;
}

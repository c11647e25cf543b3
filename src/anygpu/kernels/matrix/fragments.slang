// 16×16×16 cooperative matrices of OPERAND, built straight from registers.
//
// Vulkan leaves it open which thread holds which element. This assumes the layout that PTX
// documents, and a device must pass a test before it is used. With g = lane / 4 and t = lane % 4,
// a lane holds elements 2t, 2t + 1, 2t + 8 and 2t + 9 of line g, and then those of line g + 8. The
// lines of the right operand are its columns.

using namespace linalg;

static const MemoryScope SCOPE = MemoryScope.Subgroup;
typealias Left = CoopMat<OPERAND, SCOPE, 16, 16, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<OPERAND, SCOPE, 16, 16, CoopMatMatrixUse.MatrixB>;
typealias Sums = CoopMat<float, SCOPE, 16, 16, CoopMatMatrixUse.MatrixAccumulator>;
typealias Pair = vector<OPERAND, 2>;

#define DEFINE_MAKER(Matrix, name)                           \
    Matrix name(uint2 upper, uint2 lower)                    \
    {                                                        \
        uint4 words = uint4(upper, lower);                   \
        Matrix matrix = Matrix(OPERAND(0));                  \
        [ForceUnroll] for (int i = 0; i < 8; i++)            \
            matrix[i] = bit_cast<Pair>(words[i / 2])[i % 2]; \
        return matrix;                                       \
    }
DEFINE_MAKER(Left, make_left)
DEFINE_MAKER(Right, make_right)

Sums make_sums(float4 upper, float4 lower)
{
    Sums sums = Sums(0.0);
    [ForceUnroll] for (int i = 0; i < 8; i++) sums[i] = i < 4 ? upper[i % 4] : lower[i % 4];
    return sums;
}

float sum_of(Sums sums, int i) { return sums[i]; }

float4 line_of(Sums sums, int line)
{
    if (line == 0) return float4(sums[0], sums[1], sums[2], sums[3]);
    return float4(sums[4], sums[5], sums[6], sums[7]);
}

Sums multiply_add(Left a, Right b, Sums c) { return coopMatMulAdd<float, false>(a, b, c); }
uint as_operands(float a, float b) { return bit_cast<uint>(Pair(float2(a, b))); }

// The lower halves of two words, and their upper halves.
uint2 transposed(uint a, uint b)
{
    half4 both = half4(bit_cast<half2>(a), bit_cast<half2>(b));
    return uint2(bit_cast<uint>(both.xz), bit_cast<uint>(both.yw));
}

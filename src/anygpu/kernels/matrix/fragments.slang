// 16×8×16 cooperative matrices, built straight from registers.
//
// Vulkan leaves it open which thread holds which element. This assumes the layout that PTX
// documents for the same shape, and a device must pass a test before it is used. With
// g = lane / 4 and t = lane % 4, a lane holds these pairs of neighbouring columns or depths:
//
//   left (16×16), a word each:  (g, 2t)  (g + 8, 2t)  (g, 2t + 8)  (g + 8, 2t + 8)
//   right (16×8), a word each:  depth 2t, and depth 2t + 8, of column g
//   sums (16×8):                xy = (g, 2t)   zw = (g + 8, 2t)

using namespace linalg;

typealias Left = CoopMat<half, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<half, MemoryScope.Subgroup, 16, 8, CoopMatMatrixUse.MatrixB>;
typealias Sums = CoopMat<float, MemoryScope.Subgroup, 16, 8, CoopMatMatrixUse.MatrixAccumulator>;

Left make_left(uint4 words)
{
    Left left = Left(half(0));
    uint4 by_row = words.xzyw; // the driver numbers a lane's elements row by row
    [ForceUnroll] for (int i = 0; i < 8; i++) left[i] = bit_cast<half2>(by_row[i / 2])[i % 2];
    return left;
}

Right make_right(uint2 words)
{
    Right right = Right(half(0));
    [ForceUnroll] for (int i = 0; i < 4; i++) right[i] = bit_cast<half2>(words[i / 2])[i % 2];
    return right;
}

Sums make_sums(float4 values)
{
    Sums sums = Sums(0.0);
    [ForceUnroll] for (int i = 0; i < 4; i++) sums[i] = values[i];
    return sums;
}

float4 values_of(Sums sums) { return float4(sums[0], sums[1], sums[2], sums[3]); }
Sums multiply_add(Left a, Right b, Sums c) { return coopMatMulAdd<float, false>(a, b, c); }

// A right operand whose depth runs down the lines of an array of 16-byte units.
#define LOAD_RIGHT_ACROSS(memory, unit, pitch) \
    Right.Load<CoopMatMatrixLayout.RowMajor>(memory, unit, pitch)

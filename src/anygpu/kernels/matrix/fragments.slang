// 16×8 cooperative matrices of OPERAND, built straight from registers, and summed in ACCUMULATOR.
// They are eight words deep.
//
// Vulkan leaves it open which thread holds which element. This assumes the layout that PTX
// documents for the same shape, and a device must pass a test before it is used. With
// g = lane / 4 and t = lane % 4, a lane holds these words of the depth, and these sums:
//
//   left (16 rows):     (g, t)  (g + 8, t)  (g, t + 4)  (g + 8, t + 4)
//   right (8 columns):  t and t + 4 of column g
//   sums (16×8):        xy = (g, 2t) and (g, 2t + 1)   zw = the same of row g + 8

using namespace linalg;

static const int IN_A_WORD = 4 / sizeof(OPERAND);
static const MemoryScope SCOPE = MemoryScope.Subgroup;
typealias Left = CoopMat<OPERAND, SCOPE, 16, 8 * IN_A_WORD, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<OPERAND, SCOPE, 8 * IN_A_WORD, 8, CoopMatMatrixUse.MatrixB>;
typealias Sums = CoopMat<ACCUMULATOR, SCOPE, 16, 8, CoopMatMatrixUse.MatrixAccumulator>;
typealias Values = vector<ACCUMULATOR, 4>;

OPERAND element_of(uint word, int i) { return bit_cast<vector<OPERAND, IN_A_WORD>>(word)[i]; }

Left make_left(uint4 words)
{
    Left left = Left(element_of(0, 0));
    uint4 by_row = words.xzyw; // the driver numbers a lane's elements row by row
    [ForceUnroll] for (int i = 0; i < 4 * IN_A_WORD; i++)
        left[i] = element_of(by_row[i / IN_A_WORD], i % IN_A_WORD);
    return left;
}

Right make_right(uint2 words)
{
    Right right = Right(element_of(0, 0));
    [ForceUnroll] for (int i = 0; i < 2 * IN_A_WORD; i++)
        right[i] = element_of(words[i / IN_A_WORD], i % IN_A_WORD);
    return right;
}

Sums make_sums(Values values)
{
    Sums sums = Sums(ACCUMULATOR(0));
    [ForceUnroll] for (int i = 0; i < 4; i++) sums[i] = values[i];
    return sums;
}

Values values_of(Sums sums) { return Values(sums[0], sums[1], sums[2], sums[3]); }
Sums multiply_add(Left a, Right b, Sums c) { return coopMatMulAdd<ACCUMULATOR, false>(a, b, c); }

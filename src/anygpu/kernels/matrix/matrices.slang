// Cooperative matrices of OPERAND, summed in ACCUMULATOR. Their shape is MATRIX_M, _N and _K.

using namespace linalg;

static const MemoryScope SCOPE = MemoryScope.Subgroup;
typealias MatrixA = CoopMat<OPERAND, SCOPE, MATRIX_M, MATRIX_K, CoopMatMatrixUse.MatrixA>;
typealias MatrixB = CoopMat<OPERAND, SCOPE, MATRIX_K, MATRIX_N, CoopMatMatrixUse.MatrixB>;
typealias MatrixC =
    CoopMat<ACCUMULATOR, SCOPE, MATRIX_M, MATRIX_N, CoopMatMatrixUse.MatrixAccumulator>;

static const CoopMatMatrixLayout BY_ROWS = CoopMatMatrixLayout.RowMajor;
static const CoopMatMatrixLayout BY_COLUMNS = CoopMatMatrixLayout.ColumnMajor;

// Shared memory is an array of 16-byte units, and offsets and pitches count those.
#define HALVES 8
#define FLOATS 4

MatrixC multiply_add(MatrixA a, MatrixB b, MatrixC c)
{
    return coopMatMulAdd<ACCUMULATOR, false>(a, b, c);
}

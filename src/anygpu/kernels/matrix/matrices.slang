// Cooperative matrices of the shape MATRIX_M × MATRIX_N × MATRIX_K: float16, summed in float32.

using namespace linalg;

typealias MatrixA = CoopMat<half, MemoryScope.Subgroup, MATRIX_M, MATRIX_K, CoopMatMatrixUse.MatrixA>;
typealias MatrixB = CoopMat<half, MemoryScope.Subgroup, MATRIX_K, MATRIX_N, CoopMatMatrixUse.MatrixB>;
typealias MatrixC =
    CoopMat<float, MemoryScope.Subgroup, MATRIX_M, MATRIX_N, CoopMatMatrixUse.MatrixAccumulator>;

static const CoopMatMatrixLayout BY_ROWS = CoopMatMatrixLayout.RowMajor;
static const CoopMatMatrixLayout BY_COLUMNS = CoopMatMatrixLayout.ColumnMajor;

// Shared memory is an array of 16-byte units, and offsets and pitches count those.
#define HALVES 8
#define FLOATS 4

MatrixC multiply_add(MatrixA a, MatrixB b, MatrixC c) { return coopMatMulAdd<float, false>(a, b, c); }

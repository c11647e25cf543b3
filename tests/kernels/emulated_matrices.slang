// Stands in for matrix/matrices.slang, for any shape. A lane has some rows of one column of a
// result, and holds all of the operands that those need.

#define HALVES 8
#define FLOATS 4
static const int BY_ROWS = 0, BY_COLUMNS = 1;

static const int OWN = MATRIX_M * MATRIX_N / SUBGROUP;
int first_row() { return this_thread % SUBGROUP * OWN % MATRIX_M; }
int own_column() { return this_thread % SUBGROUP * OWN / MATRIX_M; }

// Each kernel calls its shared memory `memory`. Slang needs no declaration before a use.
ACCUMULATOR operand_at<let LAYOUT : int>(int unit, int pitch, int row, int column)
{
    static const int IN_A_WORD = 4 / sizeof(OPERAND);
    int line = LAYOUT == BY_ROWS ? row : column, element = LAYOUT == BY_ROWS ? column : row;
    int word = element / IN_A_WORD, part = element % IN_A_WORD;
    uint bits = memory[unit + line * pitch + word / 4][word % 4];
    if (IN_A_WORD == 2) return ACCUMULATOR(unpackHalf2x16ToFloat(bits)[part]);
    return ACCUMULATOR(int(bits << (24 - part * 8)) >> 24);
}

#define MEMORY_PARAMETERS <let LAYOUT : int>(int unit, int pitch)

struct MatrixA
{
    ACCUMULATOR rows[OWN * MATRIX_K];

    static MatrixA Load MEMORY_PARAMETERS
    {
        MatrixA a;
        [loop] for (int i = 0; i < OWN * MATRIX_K; i++)
            a.rows[i] = operand_at<LAYOUT>(unit, pitch, first_row() + i / MATRIX_K, i % MATRIX_K);
        return a;
    }
};

struct MatrixB
{
    ACCUMULATOR column[MATRIX_K];

    static MatrixB Load MEMORY_PARAMETERS
    {
        MatrixB b;
        [loop] for (int k = 0; k < MATRIX_K; k++)
            b.column[k] = operand_at<LAYOUT>(unit, pitch, k, own_column());
        return b;
    }
};

#define OWN_WORD(i) memory[unit + (first_row() + i) * pitch + own_column() / 4][own_column() % 4]

struct MatrixC
{
    ACCUMULATOR own[OWN];

    __init(ACCUMULATOR x) { [unroll] for (int i = 0; i < OWN; i++) own[i] = x; }

    static MatrixC Load MEMORY_PARAMETERS
    {
        MatrixC c = MatrixC(0);
        [unroll] for (int i = 0; i < OWN; i++) c.own[i] = bit_cast<ACCUMULATOR>(OWN_WORD(i));
        return c;
    }

    void Store MEMORY_PARAMETERS
    {
        [unroll] for (int i = 0; i < OWN; i++) OWN_WORD(i) = bit_cast<uint>(own[i]);
    }
};

MatrixC operator*(MatrixC a, MatrixC b)
{
    [unroll] for (int i = 0; i < OWN; i++) a.own[i] *= b.own[i];
    return a;
}

MatrixC multiply_add(MatrixA a, MatrixB b, MatrixC c)
{
    [loop] for (int k = 0; k < MATRIX_K; k++)
        [unroll] for (int i = 0; i < OWN; i++) c.own[i] += a.rows[i * MATRIX_K + k] * b.column[k];
    return c;
}

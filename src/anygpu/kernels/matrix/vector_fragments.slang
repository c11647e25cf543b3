// A worker for vector_skeleton.slang that multiplies quantised weights on matrix units, where
// decoding a weight takes half the instructions and multiplying it almost none.
//
// A subgroup takes a block of 32 depths in 32 columns. The rows are lines of the right operand.

#include "matrix/fragments.slang"
#include "matrix/codes.slang"
#include "matrix/vector_sums.slang"

// A norm's result is never stored, so nothing would report that it overflows float16.
static const float HEADROOM = NORMALISED != 0 ? 16 : 1;

uint4 as_run(float x[8], float factor)
{
    uint4 run;
    [ForceUnroll] for (int i = 0; i < 4; i++)
        run[i] = as_operands(x[2 * i] * factor, x[2 * i + 1] * factor);
    return permuted(run);
}

#if NORMALISED
groupshared uint4 staged[ROWS][DEPTH / ITEM + 4];

void stage_item(int row, int item, float x[ITEM]) { staged[row][item] = as_run(x, 1 / HEADROOM); }
#endif

struct Worker
{
    int batch, matrix, slice, first_column;
    Sums sums[PRODUCTS][2];
    LoadedCodes b[TURNS];
#if !NORMALISED
    LoadedA a[TURNS];
#endif

    int piece_of(int first, int turn) { return real_piece(first + turn * SLICES + slice); }
    int part() { return int(uint(min(first_column, COLUMNS - 1)) / 4); }
    int line() { return int(uint(first_column) / 4 % 8); }

    [mutating] void clear()
    {
        [ForceUnroll] for (int n = 0; n < 2 * PRODUCTS; n++) sums[n / 2][n % 2] = make_sums(0, 0);
    }

    [mutating] void fetch(int first, int turn)
    {
        b[turn] = load_codes(matrix, piece_of(first, turn), part());
#if !NORMALISED
        a[turn] = load_a(batch, real_row(line()), piece_of(first, turn));
#endif
    }

    [mutating] void multiply(int first, int turn)
    {
        int piece = piece_of(first, turn);
#if NORMALISED
        uint4 run = staged[min(line(), ROWS - 1)][piece];
#else
        float x[8] = {};
        use_a(a[turn], batch, real_row(line()), piece, x);
        uint4 run = as_run(x, 1);
#endif
        if (OVERHANGS && first + turn * SLICES + slice >= PIECES) run = 0;
        Right right[2] = { make_right(run.xy, 0), make_right(run.zw, 0) };
        Decoded weights = Decoded(b[turn], matrix, piece, part());
        [ForceUnroll] for (int n = 0; n < 4 * PRODUCTS; n++)
        {
            int side = n / 2 / PRODUCTS, p = n / 2 % PRODUCTS, k = n % 2;
            sums[p][k] = multiply_add(weights.left[p][side][k], right[side], sums[p][k]);
        }
    }

    void share(int column)
    {
        [ForceUnroll] for (int n = 0; n < 8 * PRODUCTS; n++)
        {
            int p = n / 8, own = n / 2 % 4, row = 2 * int(uint(slice) % 4) + n % 2;
            float sum = sum_of(sums[p][own / 2], own % 2 * 4 + n % 2) * HEADROOM;
            if (row < ROWS) partials[uint(slice) / 4][p][row][column + own] = sum;
        }
        GroupMemoryBarrierWithGroupSync();
    }
};

#include "matrix/vector_skeleton.slang"

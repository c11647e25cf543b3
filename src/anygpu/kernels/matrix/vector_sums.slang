// What the workers of vector_skeleton.slang share with it.

static const int SLICES = THREADS / ACROSS;
static const int PARTS = SLICES / SHUFFLED_SLICES;
static const int TILE_N = ACROSS * PIECE_N;

groupshared float partials[PARTS][PRODUCTS][ROWS][TILE_N];

// Rows beyond the last repeat it, and are dropped in the end.
int real_row(int row) { return ROWS == 1 ? 0 : min(row, REAL_ROWS - 1); }

// So do pieces beyond the last, which costs less than a branch.
#define OVERHANGS (PIECES % (TURNS * SLICES) != 0)
int real_piece(int piece) { return OVERHANGS ? min(piece, PIECES - 1) : piece; }

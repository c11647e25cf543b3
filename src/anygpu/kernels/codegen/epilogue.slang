// Cuts a run of results into the parts that the generated `use_part` and `store_part` take. A
// part is narrower than a run where the number of columns is no multiple of the run.

struct Finished
{
    FINISHED parts[RESULT_RUN / RESULT_PART][RESULT_PART];
};

RESULT[4] spread(vector<RESULT, 4> a) { return { a.x, a.y, a.z, a.w }; }

RESULT[8] spread(vector<RESULT, 4> a, vector<RESULT, 4> b)
{
    return { a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w };
}

struct FetchedRun
{
    LoadedPart parts[RESULT_RUN / RESULT_PART];
};

int inside(int index, int count) { return RAGGED != 0 ? min(index, count - 1) : index; }

int part_inside(int column, int i)
{
    return inside(int(uint(column) / RESULT_PART) + i, RESULT_PARTS);
}

FetchedRun fetch_run(int batch, int row, int column)
{
    FetchedRun fetched;
    [unroll] for (int i = 0; i < RESULT_RUN / RESULT_PART; i++)
        fetched.parts[i] = load_part(batch, inside(row, RESULT_ROWS), part_inside(column, i));
    return fetched;
}

Finished finish_run(int batch, int row, int column, FetchedRun fetched, RESULT results[RESULT_RUN])
{
    Finished finished;
    row = inside(row, RESULT_ROWS);
    [unroll] for (int i = 0; i < RESULT_RUN / RESULT_PART; i++)
    {
        RESULT own[RESULT_PART];
        [unroll] for (int j = 0; j < RESULT_PART; j++) own[j] = results[i * RESULT_PART + j];
        use_part(fetched.parts[i], batch, row, part_inside(column, i), own, finished.parts[i]);
    }
    return finished;
}

Finished finish_run(int batch, int row, int column, RESULT results[RESULT_RUN])
{
    return finish_run(batch, row, column, fetch_run(batch, row, column), results);
}

void store_run(int batch, int row, int column, Finished finished)
{
    [unroll] for (int i = 0; i < RESULT_RUN / RESULT_PART; i++)
    {
        int part = int(uint(column) / RESULT_PART) + i;
        if (RAGGED == 0 || (row < RESULT_ROWS && part < RESULT_PARTS))
            store_part(batch, row, part, finished.parts[i]);
    }
}

void write_run(int batch, int row, int column, RESULT results[RESULT_RUN])
{
    store_run(batch, row, column, finish_run(batch, row, column, results));
}

// Which tile, as (row, column), and which of the batch a workgroup computes. Tiles are visited in
// bands of rows, so that those in flight share their operands in the cache.
int2 tile_of(int group, out int batch)
{
    const uint band = 8;
    uint tiles = uint(TILES_M * TILES_N);
    batch = BATCHED != 0 ? int(uint(group) / tiles) : 0;
    uint number = uint(group) - uint(batch) * tiles;

    uint first = number / (band * uint(TILES_N)) * band;
    uint within = number - first * uint(TILES_N);
    uint height = min(band, uint(TILES_M) - first);
    uint column = height == band ? within / band : within / height;
    return int2(int(first + within - column * height), int(column));
}

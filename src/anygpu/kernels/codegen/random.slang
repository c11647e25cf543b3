// Threefry-2x32 with 20 rounds, for the counter (counter, 0).

uint2 threefry(uint counter, uint low, uint high)
{
    const uint turns[8] = { 13, 15, 26, 6, 17, 29, 16, 24 };
    const uint words[3] = { low, high, low ^ high ^ 0x1BD11BDAu };
    uint a = counter + low, b = high;
    [ForceUnroll] for (int block = 1; block <= 5; block++)
    {
        [ForceUnroll] for (int i = 0; i < 4; i++)
        {
            uint turn = turns[(block - 1) % 2 * 4 + i];
            a += b;
            b = (b << turn | b >> (32 - turn)) ^ a;
        }
        a += words[block % 3];
        b += words[(block + 1) % 3] + uint(block);
    }
    return uint2(a, b);
}

uint op_threefry_first(uint counter, uint low, uint high) { return threefry(counter, low, high).x; }
uint op_threefry_second(uint counter, uint low, uint high)
{
    return threefry(counter, low, high).y;
}

float op_dropped(float x, uint query, uint key, uint threshold, float fill)
{
    uint mixed = (query ^ key) * 0x9E3779B1u;
    return (mixed ^ mixed >> 15) * 0x85EBCA6Bu < threshold ? fill : x;
}

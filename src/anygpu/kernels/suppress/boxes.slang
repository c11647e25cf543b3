// Boxes, as (low y, low x, high y, high x), and whether one suppresses another.

static const int KEPT_LAST = CHUNK, KEPT_IN_ALL = CHUNK + 1;

float4 load_box(int row, int box)
{
    int at = row * LENGTH + box;
    return float4(load_corner(at, 0), load_corner(at, 1), load_corner(at, 2), load_corner(at, 3));
}

uint significand(float x) { return (asuint(x) & 0x7FFFFF) | 0x800000; }
int exponent(float x) { return (asint(x) >> 23) & 0xFF; }

// Whether a / b, correctly rounded, exceeds `threshold`. A GPU's division is a few units off, so a
// close call compares `a` with `b` times the midpoint above the threshold, in integers. Those
// overflow, but their difference is small.
bool ratio_exceeds(float a, float b, float threshold)
{
    float ratio = a / b;
    bool normal = a >= 1e-30 && threshold >= 1e-30 && threshold < INFINITY;
    if (!normal || uint(asint(ratio) - asint(threshold) + 8) > 16) return ratio > threshold;
    int shift = exponent(a) - exponent(b) - exponent(threshold) + 151;
    return int((significand(a) << shift) - significand(b) * (2 * significand(threshold) + 1)) > 0;
}

float area(float4 box)
{
    return strict_product(strict_sum(box.z, -box.x), strict_sum(box.w, -box.y));
}

bool overlap(float4 a, float4 b, float threshold)
{
    float2 sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), 0.0);
    float common = strict_product(sides.x, sides.y);
    if (common == 0 && threshold >= 0) return false; // as for most pairs
    float either = strict_sum(strict_sum(area(a), area(b)), -common);
    return either != 0 && ratio_exceeds(common, either, threshold);
}

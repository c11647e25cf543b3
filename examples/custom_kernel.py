"""A tiled kernel of our own, as an operator in the middle of an ONNX model.

The model finds each point's nearest centre. ONNX has no operator for Manhattan distances.

Usage: python examples/custom_kernel.py [DEVICE]
"""

import sys

import numpy as np
import onnx

import anygpu

SOURCE = """
StructuredBuffer<float> points;
StructuredBuffer<float> centres;
RWStructuredBuffer<float> distances;
cbuffer Sizes { uint rows; uint columns; uint depth; float scale; };

#define TILE 16
groupshared float point_tile[TILE][TILE];
groupshared float centre_tile[TILE][TILE + 1]; // the padding spreads a column over the banks

[numthreads(TILE, TILE, 1)]
void manhattan(uint3 group: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    uint row = group.y * TILE + local.y, column = group.x * TILE + local.x;
    uint centre = group.x * TILE + local.y;
    float sum = 0;
    for (uint start = 0; start < depth; start += TILE)
    {
        uint k = start + local.x;
        point_tile[local.y][local.x] = row < rows && k < depth ? points[row * depth + k] : 0;
        centre_tile[local.y][local.x] =
            centre < columns && k < depth ? centres[centre * depth + k] : 0;
        GroupMemoryBarrierWithGroupSync();
        for (uint i = 0; i < TILE; i++)
            sum += abs(point_tile[local.y][i] - centre_tile[local.x][i]);
        GroupMemoryBarrierWithGroupSync();
    }
    if (row < rows && column < columns) distances[row * columns + column] = scale * sum;
}
"""
TILE = 16

MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
nearest (float[count, 40] x, float[50, 40] centres) => (float[count, 50] weights) {
    points = Tanh(x)
    distances = com.example.Manhattan<scale = -0.5>(points, centres)
    weights = Softmax(distances)
}
"""


def definition(points, centres, scale):
    return scale * np.abs(points[:, None] - centres).sum(-1)


kernel = anygpu.Kernel(SOURCE, numpy=definition)


def manhattan(points, centres, *, scale=1.0):
    """The operator: its inputs are positional, and its attributes are keywords."""
    (rows, depth), columns = points.shape, centres.shape[0]
    (distances,) = kernel(
        points,
        centres,
        outputs=[((rows, columns), "float32")],
        groups=((columns + TILE - 1) // TILE, (rows + TILE - 1) // TILE),
        parameters={"rows": rows, "columns": columns, "depth": depth, "scale": scale},
    )
    return distances


def main(device="auto"):
    model = onnx.parser.parse_model(MODEL)
    session = anygpu.Session(model, device, operators={"com.example::Manhattan": manhattan})
    random = np.random.default_rng(0)
    centres = random.standard_normal((50, 40), np.float32)
    for count in (100, 37):  # a new size compiles nothing
        x = random.standard_normal((count, 40), np.float32)
        weights = session.run({"x": x, "centres": centres})["weights"]
        expected = np.exp(definition(np.tanh(x), centres, -0.5))
        np.testing.assert_allclose(weights, expected / expected.sum(-1, keepdims=True), rtol=1e-3)
        print(f"{count} points: nearest centres {weights.argmax(-1)[:8]} ..., as NumPy gives")

    report = session.report()
    print(f"on {report.device}, with {len(report.fallbacks)} nodes left to the CPU:")
    for dispatch in report.dispatches:
        print(f"  {dispatch.kernel}: {', '.join(dispatch.nodes)}")
    return session


if __name__ == "__main__":
    main(*sys.argv[1:])

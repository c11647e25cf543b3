// A ring of cubes over a chequered floor, and the split view that shows the result.

struct Surface
{
    float4 position : SV_Position;
    float2 uv : TEXCOORD;
    nointerpolation float light : LIGHT; // negative for the floor
};

uniform float time;
uniform float aspect;
Texture2D<float4> photo;
SamplerState smooth;

static const int CUBES = 7;
static const float2 CORNERS[6] = { {0, 0}, {1, 0}, {1, 1}, {0, 0}, {1, 1}, {0, 1} };

float3 about_y(float3 p, float a)
{
    return float3(cos(a) * p.x + sin(a) * p.z, p.y, cos(a) * p.z - sin(a) * p.x);
}

float3 about_x(float3 p, float a) { return about_y(p.yxz, a).yxz; }

float3 on_face(float3 p, uint face)
{
    return face < 4 ? about_y(p, face * 1.5707963) : about_x(p, (face - 4.5) * 3.1415927);
}

// Six vertices are the floor, and each 36 after them are a cube.
[shader("vertex")]
Surface place(uint vertex : SV_VertexID)
{
    Surface result;
    result.uv = CORNERS[vertex % 6];
    float2 corner = result.uv * 2 - 1;
    float3 p = float3(corner.x * 14, -1.8, corner.y * 14);
    result.light = -1;
    if (vertex >= 6)
    {
        uint cube = (vertex - 6) / 36, face = (vertex - 6) / 6 % 6;
        float spin = 0.4 * time + cube, tilt = 0.3 * sin(time + 2 * cube);
        float3 normal = about_y(about_x(on_face(float3(0, 0, -1), face), tilt), spin);
        p = about_y(about_x(on_face(float3(corner.x, -corner.y, -1), face), tilt), spin);
        p += about_y(float3(4.4, 0, 0), cube * 6.2831853 / CUBES);
        result.light = 0.8 - 0.3 * about_y(normal, 0.15 * time).z + 0.15 * normal.y;
    }
    p = about_x(about_y(p, 0.15 * time), 0.4) + float3(0, 0.6, 9.5);
    result.position = float4(p.x * 2.1 / aspect, p.y * 2.1, p.z - 0.5, p.z);
    return result;
}

[shader("fragment")]
float4 shade(Surface surface) : SV_Target
{
    float3 picture = photo.Sample(smooth, surface.uv * float2(0.66, 1) + float2(0.13, 0)).rgb;
    float2 wave = sin(surface.uv * 88);
    float2 side = clamp(wave / fwidth(wave), -1, 1);
    float3 ground = lerp(float3(0.16, 0.2, 0.26), float3(0.62), side.x * side.y * 0.5 + 0.5);
    return float4(surface.light < 0 ? ground : picture * surface.light, 1);
}

Texture2D<float4> small;
Texture2D<float4> large;
uniform float2 window;

[shader("vertex")]
float4 cover(uint vertex : SV_VertexID) : SV_Position
{
    return float4(vertex == 1 ? 3 : -1, vertex == 2 ? 3 : -1, 0, 1);
}

[shader("fragment")]
float4 split(float4 position : SV_Position) : SV_Target
{
    float2 uv = position.xy / window;
    if (abs(position.x - window.x / 2) < 1)
        return float4(1);
    return uv.x < 0.5 ? small.SampleLevel(smooth, uv, 0) : large.SampleLevel(smooth, uv, 0);
}

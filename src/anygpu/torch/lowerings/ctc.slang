// The recursion of connectionist temporal classification (Graves and others, 2006), in logarithms.
//
// A workgroup takes one sample through time. Its states are the labels with a blank around each.
// The result is the chance of the frames up to each time, or from it on if `reverse`, over the
// paths that are in each state then.

StructuredBuffer<float> emissions; // [batch, steps, states]
StructuredBuffer<int> labels;      // [batch, states]
StructuredBuffer<int> frames;      // [batch]
StructuredBuffer<int> used_states; // [batch]
RWStructuredBuffer<float> chances; // [batch, steps, states]
cbuffer Settings { uint batch; uint groups; int steps; int states; bool reverse; };

static const int THREADS = 64;
static const float NEVER = asfloat(0xFF800000u);

float log_sum(float a, float b, float c)
{
    float peak = max(a, max(b, c));
    peak = peak == NEVER ? 0.0 : peak;
    float total = exp(a - peak) + exp(b - peak) + exp(c - peak);
    return total == 0 ? NEVER : log(total) + peak;
}

[numthreads(THREADS, 1, 1)]
void ctc(uint3 group : SV_GroupID, uint3 thread : SV_GroupThreadID)
{
    int forward = reverse ? -1 : 1;
    for (uint sample = group.x; sample < batch; sample += groups)
    {
        int length = frames[sample], used = used_states[sample];
        for (int step = 0; step < steps; step++)
        {
            int time = reverse && step < length ? length - 1 - step : step;
            for (int state = thread.x; state < states; state += THREADS)
            {
                int label = sample * states + state;
                int here = (sample * steps + time) * states + state;
                int before = here - forward * states;
                int passed = reverse ? used - 1 - state : state;
                float chance = NEVER;
                if (step < length && state < used)
                {
                    float stay = step == 0 && passed < 2 ? 0.0 : NEVER, move = NEVER, skip = NEVER;
                    if (step > 0)
                    {
                        stay = chances[before];
                        if (passed > 0) move = chances[before - forward];
                        if (passed > 1)
                        {
                            if (labels[label] != labels[label - 2 * forward])
                                skip = chances[before - 2 * forward];
                        }
                    }
                    chance = log_sum(stay, move, skip) + emissions[here];
                }
                chances[here] = chance;
            }
            DeviceMemoryBarrierWithGroupSync();
        }
    }
}

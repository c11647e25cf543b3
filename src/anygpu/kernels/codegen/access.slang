// How kernels reach memory: by a slot and an offset, never by a pointer of their own.
//
// A slot is an array of units (uint4, uint2, uint, or a narrow integer for single stores). With
// DEVICE_ADDRESSES its parameter is an address. Without, it is a typed read-write structured
// buffer, and its parameter is a byte offset into that.

#if DEVICE_ADDRESSES

#define SLOT_PARAMETER(Unit, slot) Unit* slot
#define SLOT_BINDING(Unit, slot, number)
#define UNIT(Unit, slot, index) parameters.slot[index]
#if SHORT_OFFSETS // which a load adds to the address by itself
#define ADDRESS(Unit, slot, index) \
    ((Unit*)(uint64_t(parameters.slot) + uint64_t(uint(index) * uint(sizeof(Unit)))))
#else
#define ADDRESS(Unit, slot, index) (parameters.slot + (index))
#endif
// Slang assumes only the alignment of a vector's elements unless it is told more.
#define LOAD(Unit, slot, index) loadAligned<sizeof(Unit)>(ADDRESS(Unit, slot, index))
// A constant that is added to the address, and not to the index, costs no instruction.
#define LOAD_PAST(Unit, slot, index, constant) \
    loadAligned<sizeof(Unit)>(ADDRESS(Unit, slot, uint(index)) + (constant))
#define STORE(Unit, slot, index, bits) storeAligned<sizeof(Unit)>(ADDRESS(Unit, slot, index), bits)

#else

#define SLOT_PARAMETER(Unit, slot) uint2 slot
#define SLOT_BINDING(Unit, slot, number) \
    [root] [[vk::binding(number)]] RWStructuredBuffer<Unit> slot##_buffer;
#define UNIT(Unit, slot, index) slot##_buffer[parameters.slot.x / sizeof(Unit) + (index)]
// Without a call, Slang loads a vector's elements one by one, and on Metal takes the whole vector
// for its first element.
Unit loaded_whole<Unit>(Unit unit) { return unit; }
#define LOAD(Unit, slot, index) loaded_whole(UNIT(Unit, slot, index))
#define LOAD_PAST(Unit, slot, index, constant) LOAD(Unit, slot, (index) + (constant))
#define STORE(Unit, slot, index, bits) UNIT(Unit, slot, index) = bits

#endif

// Stores one element of `width` bits on a device without narrow stores. Its neighbours in the
// word belong to other threads, hence the atomics.
#define STORE_PART(slot, element, width, bits)                                               \
    {                                                                                        \
        uint shift = uint(element) % (32 / width) * width;                                   \
        int word = int(uint(element) / (32 / width));                                        \
        InterlockedAnd(UNIT(uint, slot, word), ~(((1u << width) - 1) << shift));             \
        InterlockedOr(UNIT(uint, slot, word), ((bits) & ((1u << width) - 1)) << shift);      \
    }

// Workgroups are numbered along one axis, which wraps because devices limit each axis. A long
// dispatch is made in slices, each with a first group of its own.
int group_number(uint3 id)
{
    ANYGPU_KEEP_IEEE
#if defined(ANYGPU_CUDA) && defined(THREADS)
    // Slang does not tell NVRTC the size of a workgroup, whose registers might then not fit.
#define QUOTED(x) #x
#define BOUNDED(threads) "#define run __launch_bounds__(" QUOTED(threads) ") run\n"
    __requirePrelude(BOUNDED(THREADS));
#endif
    return int(id.y * GRID_WIDTH + id.x) + parameters.first_group;
}

// A thread's number in its workgroup. Where subgroups are used, each has consecutive numbers.
int thread_number(uint local)
{
    // A warp is consecutive threads already. Direct3D cannot number its waves, so the self-test
    // checks that they are too.
#if SUBGROUP && !defined(ANYGPU_CUDA) && !defined(ANYGPU_D3D12)
    uint subgroup = spirv_asm {
        OpCapability GroupNonUniform;
        result:$$uint = OpLoad builtin(SubgroupId:uint);
    };
    return int(subgroup * SUBGROUP + WaveGetLaneIndex());
#else
    return int(local);
#endif
}

// The `x` of the lane whose number differs from this one's in the bits of `distance`. The whole
// subgroup must take part.
#ifdef ANYGPU_CUDA
// For its own intrinsics, Slang would track the active lanes with a vote at every branch.
float exchange(float x, int distance) { __intrinsic_asm "__shfl_xor_sync(0xFFFFFFFF, $0, $1)"; }
#else
#define exchange(x, distance) WaveReadLaneAt(x, int(WaveGetLaneIndex()) ^ distance)
#endif

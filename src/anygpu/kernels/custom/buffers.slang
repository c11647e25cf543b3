// Structured buffers for the user's source, under both forms of buffer access.
//
// A tensor is a range of a larger buffer, so a driver cannot check an index against it. These do:
// an access outside touches no other tensor, and fails the run.

#if ANYGPU_DEVICE_ADDRESSES
// A variable that holds a pointer needs a decoration that Slang leaves out, so this holds a number.
#define ANYGPU_MEMORY uint64_t address; property T* data { get { return (T*)address; } }
#define ANYGPU_PARAMETER(T, slot) uint64_t slot
#define ANYGPU_BINDING(T, slot, number)
#define ANYGPU_DATA(slot) anygpu_parameters.slot
#define ANYGPU_FIRST(T, slot) 0
#define ANYGPU_STATUS ((uint*)anygpu_parameters.status)[0]
#else
#define ANYGPU_MEMORY RWStructuredBuffer<T> data;
#define ANYGPU_PARAMETER(T, slot) uint2 slot
#define ANYGPU_BINDING(T, slot, number) \
    [root] [[vk::binding(number)]] RWStructuredBuffer<T> anygpu_##slot;
#define ANYGPU_DATA(slot) anygpu_##slot
#define ANYGPU_FIRST(T, slot) (anygpu_parameters.slot.x / sizeof(T))
#define ANYGPU_STATUS anygpu_status[ANYGPU_FIRST(uint, status)]
#endif

#define ANYGPU_BUFFER_MEMBERS                                                    \
    ANYGPU_MEMORY                                                                \
    uint first;                                                                  \
    uint count;                                                                  \
    uint check;                                                                  \
    uint place(uint index)                                                       \
    {                                                                            \
        if (index >= count) anygpu_fail(check);                                  \
        return first + select(index < count, index, 0u);                         \
    }                                                                            \
    uint getCount() { return count; }                                            \
    void GetDimensions(out uint elements, out uint stride)                       \
    {                                                                            \
        elements = count;                                                        \
        stride = sizeof(T);                                                      \
    }                                                                            \
    T Load(uint index) { return data[place(index)]; }

struct CheckedStructuredBuffer<T>
{
    ANYGPU_BUFFER_MEMBERS
    __subscript(uint index) -> T { get { return Load(index); } }
}

struct CheckedRWStructuredBuffer<T>
{
    ANYGPU_BUFFER_MEMBERS
    __subscript(uint index) -> T
    {
        get { return Load(index); }
        [nonmutating] set { data[place(index)] = newValue; }
    }
}

#define ANYGPU_BUFFER(Kind, T, slot, count, check) \
    Kind<T>(ANYGPU_DATA(slot), ANYGPU_FIRST(T, slot), uint(count), uint(check))

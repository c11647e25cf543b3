// What Slang leaves to us on the APIs other than Vulkan. Custom kernels get it too.

// Slang hands this word on to languages that lack it. Neither reorders arithmetic.
#if defined(ANYGPU_CUDA) || defined(ANYGPU_METAL)
#define precise
#endif

// On Direct3D 12, SlangPy binds a buffer with this attribute by its address, as a root descriptor.
// A view in a table would have at most 2^27 elements.
[__AttributeUsage(_AttributeTargets.Var)]
struct rootAttribute {};

// A statement that every kernel must reach. By default, Metal assumes that nothing is NaN or
// infinite.
#ifdef ANYGPU_METAL
#define ANYGPU_KEEP_IEEE __requirePrelude("#pragma METAL fp math_mode(safe)\n");
#elif !defined(ANYGPU_KEEP_IEEE) // slang.py defines it for SlangPy on Vulkan
#define ANYGPU_KEEP_IEEE
#endif

// Runs the models that `anygpu export` has written, on Vulkan or Direct3D 12.

#ifndef ANYGPU_H
#define ANYGPU_H

#include <stddef.h>
#include <stdint.h>

#if defined(ANYGPU_BUILDING_LIBRARY) && defined(_WIN32)
#define ANYGPU_API __declspec(dllexport)
#elif defined(ANYGPU_BUILDING_LIBRARY)
#define ANYGPU_API __attribute__((visibility("default")))
#elif defined(ANYGPU_USING_LIBRARY) && defined(_WIN32)
#define ANYGPU_API __declspec(dllimport)
#else
#define ANYGPU_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define ANYGPU_MAX_RANK 8

typedef enum anygpu_status {
    ANYGPU_OK,
    ANYGPU_BAD_ARGUMENT,
    ANYGPU_NO_GPU,
    ANYGPU_BAD_SIZE,     // outside the exported ranges, or refused by the model
    ANYGPU_SMALL_BUFFER, // a tensor has fewer bytes than its shape needs
    ANYGPU_BAD_WEIGHTS,  // missing, damaged, or of another export
    ANYGPU_BAD_VALUE,    // such as an index that is out of range
    ANYGPU_OVERFLOW,     // a value does not fit float16
    ANYGPU_OUT_OF_MEMORY,
    ANYGPU_DEVICE_LOST, // close all sessions on the device, and open them again
    ANYGPU_DEVICE_FAILED,
    ANYGPU_NOT_PREPARED,
    ANYGPU_NOT_RECORDABLE,
} anygpu_status;

typedef struct anygpu_model anygpu_model;
typedef struct anygpu_session anygpu_session;

// Dense, row-major elements of the type that the model declares. Without a name, a tensor stands
// for the input or output at its position.
typedef struct anygpu_tensor {
    const char *name;
    void *data;
    size_t bytes;
    int32_t rank;
    int64_t shape[ANYGPU_MAX_RANK];
} anygpu_tensor;

typedef struct anygpu_info {
    const char *name;
    const char *type;    // as NumPy names it, such as "float32"
    const char *picture; // the format of its pixels, or NULL
    int32_t item_size;
    int32_t rank; // -1 for an output, whose shape a run gives
    int64_t low[ANYGPU_MAX_RANK], high[ANYGPU_MAX_RANK];
} anygpu_info;

// An application's device, from an instance of Vulkan 1.2 or later.
typedef struct anygpu_vulkan {
    void *instance, *physical_device, *device, *queue;
    uint32_t queue_family;
    const char *features; // those that it has enabled, such as "shaderInt64 bufferDeviceAddress"
} anygpu_vulkan;

// An application's ID3D12Device, and an ID3D12CommandQueue of the direct or the compute type.
typedef struct anygpu_direct3d {
    void *device, *queue;
} anygpu_direct3d;

// Any field may be zero.
typedef struct anygpu_options {
    const char *device;  // auto, high-performance, min-power, vulkan[:N] or d3d12[:N]
    const char *weights; // a path, in UTF-8 like all text
    const char *cache;   // a folder in which to keep pipelines and the verdicts of tests
    const char *without; // features to leave unused, such as "cooperative-matrix subgroups"

    const void *weights_data; // in place of the path; it must outlive the session
    size_t weights_bytes;

    // One of these takes the place of `device`.
    anygpu_session *share;
    const anygpu_vulkan *vulkan;
    const anygpu_direct3d *direct3d;

    uint32_t frames; // in flight, for `anygpu_record`; by default, 3
} anygpu_options;

// A part of an application's VkBuffer or ID3D12Resource or, for a picture, a texture.
typedef struct anygpu_resource {
    const char *name;
    void *buffer, *texture;
    uint64_t offset; // a multiple of 16
    size_t bytes;    // from there on
    uint32_t
        state; // the VkImageLayout or D3D12_RESOURCE_STATES that the texture is in, and stays in
    int32_t rank;
    int64_t shape[ANYGPU_MAX_RANK];
} anygpu_resource;

ANYGPU_API anygpu_status anygpu_open(const anygpu_model *model, const anygpu_options *options,
                                     anygpu_session **session);

// Fills in each output's rank and shape. If its `data` is the caller's, the result is copied
// there. If that is NULL, or was set by an earlier run, it becomes the session's own memory, which
// holds the result until the next run.
ANYGPU_API anygpu_status anygpu_run(anygpu_session *session, const anygpu_tensor *inputs,
                                    size_t input_count, anygpu_tensor *outputs,
                                    size_t output_count);

// Makes all that `anygpu_record` needs for inputs of these shapes, and fills in each output's
// rank, shape and, if it has no buffer yet, bytes. It may use the queue, and wait for it.
ANYGPU_API anygpu_status anygpu_prepare(anygpu_session *session, const anygpu_resource *inputs,
                                        size_t input_count, anygpu_resource *outputs,
                                        size_t output_count);

// Adds a run to a VkCommandBuffer or an ID3D12GraphicsCommandList, with barriers on both sides.
// `frame` is below `options.frames`, and the commands that last had it must have ended.
ANYGPU_API anygpu_status anygpu_record(anygpu_session *session, void *commands, uint32_t frame,
                                       const anygpu_resource *inputs, size_t input_count,
                                       const anygpu_resource *outputs, size_t output_count);

// Once a frame's commands have ended: whether a kernel has met a bad index or an overflow.
ANYGPU_API anygpu_status anygpu_check(anygpu_session *session, uint32_t frame);

// Recorded commands must have ended. The session may be NULL.
ANYGPU_API anygpu_status anygpu_close(anygpu_session *session);

// Why the last call that failed on this thread did.
ANYGPU_API const char *anygpu_last_error(void);

// NULL beyond the last.
ANYGPU_API const anygpu_info *anygpu_input(const anygpu_model *model, size_t index);
ANYGPU_API const anygpu_info *anygpu_output(const anygpu_model *model, size_t index);

ANYGPU_API const char *anygpu_device_name(const anygpu_session *session);
ANYGPU_API const char *anygpu_profile_name(const anygpu_session *session);

#ifdef __cplusplus
}
#endif

#endif

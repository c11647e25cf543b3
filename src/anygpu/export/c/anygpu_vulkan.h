// What the files of the Vulkan backend share.

#ifndef ANYGPU_VULKAN_H
#define ANYGPU_VULKAN_H

#include "anygpu_runtime.h"
#include "anygpu_vulkan_api.h"

#define DECLARE_FUNCTION(name) PFN_vk##name name;

#define TYPE(name) .sType = VK_TYPE_##name
#define CALL(name, ...) agpu_vulkan_status(vk->name(__VA_ARGS__), #name)
#define CREATE(kind, info, made) CALL(Create##kind, vk->device, info, NULL, made)
#define DESTROY(kind, handle) ((handle) ? vk->Destroy##kind(vk->device, handle, NULL) : (void)0)

typedef struct {
    uint32_t vendor, driver, registers, subgroup, without;
    bool full_subgroups, keeps_subnormals, is_second_choice;
} agpu_quirks;

typedef struct {
    void *instance, *device, *queue;
    uint32_t family;
    const agpu_quirks *quirks;
    bool pins_subgroups;
    VkPhysicalDeviceMemoryProperties memory;
    VkPhysicalDeviceFloatControlsProperties floats;
    uint64_t semaphore, submitted;
    uint64_t set_layouts[2], layouts[2]; // for kernels with bound buffers, and with addresses
    INSTANCE_FUNCTIONS(DECLARE_FUNCTION)
    DEVICE_FUNCTIONS(DECLARE_FUNCTION)
} agpu_vulkan;

anygpu_status agpu_vulkan_status(int32_t result, const char *function);
anygpu_status agpu_vulkan_list(agpu_device *device, agpu_adapter *adapters, size_t *count);
anygpu_status agpu_vulkan_open(agpu_device *device);
anygpu_status agpu_vulkan_adopt(agpu_device *device, const anygpu_options *options);
void agpu_vulkan_close(agpu_device *device);
anygpu_status agpu_vulkan_create_layouts(agpu_vulkan *vk);
anygpu_status agpu_vulkan_create_pipeline(agpu_device *device, agpu_build *build,
                                          uint64_t *pipeline);

#endif

// Finds out what Vulkan's devices offer, and opens or adopts one.

#include "anygpu_vulkan.h"

#ifdef _WIN32
#define LOADER "vulkan-1.dll"
#else
#define LOADER "libvulkan.so.1"
#endif
#define FROM_INSTANCE(name) vk->name = (PFN_vk##name)find(vk->instance, "vk" #name);
#define FROM_DEVICE(name) vk->name = (PFN_vk##name)find(vk->device, "vk" #name);

typedef agpu_symbol (*finder)(void *, const char *);

// Each structure of features, and the extension that adds it. The first is the head of the chain.
static const struct {
    uint32_t type;
    const char *extension;
} holders[] = {AGPU_FEATURE_STRUCTURES};
// A feature needs all the flags that name it. Those that name none are enabled where offered.
static const struct {
    const char *name;
    uint32_t features, holder, word;
} flags[] = {AGPU_FEATURE_FLAGS};
static const agpu_quirks quirks[] = {AGPU_QUIRKS}; // the first that fits applies

typedef union {
    VkPhysicalDeviceFeatures2 head;
    uint32_t words[sizeof(VkPhysicalDeviceFeatures2) / sizeof(uint32_t)];
} holder;

typedef struct {
    VkExtensionProperties extensions[1024];
    uint32_t extension_count;
    holder holders[COUNT(holders)];
    bool is_usable;
} offer;

anygpu_status agpu_vulkan_status(int32_t result, const char *function) {
    if (result >= 0) return ANYGPU_OK;
    if (result == VK_ERROR_DEVICE_LOST)
        return FAIL(DEVICE_LOST, "the device was lost (in vk%s)", function);
    if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
        return FAIL(OUT_OF_MEMORY, "out of memory (in vk%s)", function);
    return FAIL(DEVICE_FAILED, "vk%s failed with error %d", function, result);
}

static bool offers(const offer *offered, const char *extension) {
    UP_TO(i, extension ? offered->extension_count : 0)
        if (!strcmp(offered->extensions[i].extensionName, extension)) return true;
    return !extension;
}

static void link_after(void *head, void *structure, bool is_wanted) {
    if (!is_wanted) return;
    size_t next = offsetof(VkPhysicalDeviceFeatures2, pNext);
    memcpy((char *)structure + next, (char *)head + next, sizeof(void *));
    memcpy((char *)head + next, &structure, sizeof(void *));
}

// `enabled` has the names of an application's flags. Without it, all that are offered count.
static uint32_t features_of(agpu_vulkan *vk, void *physical, offer *offered, const char *enabled) {
    UP_TO(i, COUNT(holders)) {
        offered->holders[i] = (holder){.head.sType = holders[i].type};
        link_after(offered->holders, &offered->holders[i],
                   i && offers(offered, holders[i].extension));
    }
    vk->GetPhysicalDeviceFeatures2(physical, offered->holders);
    uint32_t named = 0, lacking = 0;
    UP_TO(i, COUNT(flags)) {
        bool has = offered->holders[flags[i].holder].words[flags[i].word];
        named |= flags[i].features;
        if (!has || (enabled && !agpu_has_word(enabled, flags[i].name)))
            lacking |= flags[i].features;
    }
    return named & ~lacking;
}

static void list_matrices(agpu_vulkan *vk, agpu_adapter *adapter) {
    VkCooperativeMatrixPropertiesKHR shapes[256];
    uint32_t count = COUNT(shapes);
    UP_TO(i, count)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){TYPE(CooperativeMatrixPropertiesKHR)};
    if (vk->GetPhysicalDeviceCooperativeMatrixPropertiesKHR(adapter->handle, &count, shapes) < 0)
        return;
    UP_TO(i, count) {
        const VkCooperativeMatrixPropertiesKHR *x = &shapes[i];
        bool is_plain = x->scope == VK_SCOPE_SUBGROUP && !x->saturatingAccumulation &&
                        x->AType == x->BType && x->CType == x->ResultType;
        if (is_plain && adapter->matrix_count < COUNT(adapter->matrices))
            adapter->matrices[adapter->matrix_count++] =
                (agpu_matrix){x->MSize, x->NSize, x->KSize, x->AType, x->CType};
    }
}

static void describe_memory(agpu_vulkan *vk, agpu_adapter *adapter) {
    vk->GetPhysicalDeviceMemoryProperties(adapter->handle, &vk->memory);
    uint32_t mapped = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
                      VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    UP_TO(i, vk->memory.memoryTypeCount) {
        VkMemoryType type = vk->memory.memoryTypes[i];
        uint64_t size = vk->memory.memoryHeaps[type.heapIndex].size;
        if (type.propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
            adapter->memory = MAX(adapter->memory, size);
        // Without a resizable BAR it is a window of 256 MiB, which the driver itself needs.
        if (agpu_shares_memory(adapter) ||
            ((type.propertyFlags & mapped) == mapped && size > 1u << 29))
            adapter->features |= AGPU_MAPPED_DEVICE_MEMORY;
    }
}

// NVIDIA gives a queue without graphics twice the shared memory on each core.
static uint32_t best_family(agpu_vulkan *vk, void *physical) {
    VkQueueFamilyProperties families[32];
    uint32_t count = COUNT(families), best = AGPU_NONE;
    vk->GetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
    for (uint32_t i = 0; i < count; i++) {
        if (!(families[i].queueFlags & VK_QUEUE_COMPUTE_BIT)) continue;
        if (!(families[i].queueFlags & VK_QUEUE_GRAPHICS_BIT)) return i;
        best = MIN(best, i);
    }
    return best;
}

// It also leaves the adapter's own facts in the backend.
static void describe(agpu_device *device, void *physical, const char *enabled, offer *offered,
                     agpu_adapter *adapter) {
    agpu_vulkan *vk = device->native;
    VkPhysicalDeviceProperties2 head = {TYPE(PhysicalDeviceProperties2)};
    const VkPhysicalDeviceProperties *basics = &head.properties;
    vk->GetPhysicalDeviceProperties2(physical, &head);
    offered->extension_count = COUNT(offered->extensions);
    offered->is_usable = basics->apiVersion >= VK_API_VERSION_1_2 &&
                         (vk->family = best_family(vk, physical)) != AGPU_NONE &&
                         vk->EnumerateDeviceExtensionProperties(
                             physical, NULL, &offered->extension_count, offered->extensions) >= 0;
    if (!offered->is_usable) return;

    VkPhysicalDeviceVulkan11Properties core = {TYPE(PhysicalDeviceVulkan11Properties)};
    VkPhysicalDeviceDriverProperties driver = {TYPE(PhysicalDeviceDriverProperties)};
    VkPhysicalDeviceSubgroupSizeControlProperties sizes = {
        TYPE(PhysicalDeviceSubgroupSizeControlProperties)};
    VkPhysicalDeviceShaderIntegerDotProductProperties dot = {
        TYPE(PhysicalDeviceShaderIntegerDotProductProperties)};
    VkPhysicalDeviceMaintenance4Properties buffers = {TYPE(PhysicalDeviceMaintenance4Properties),
                                                      .maxBufferSize = UINT64_MAX};
    VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia = {
        TYPE(PhysicalDeviceShaderSMBuiltinsPropertiesNV)};
    VkPhysicalDeviceShaderCorePropertiesAMD amd = {TYPE(PhysicalDeviceShaderCorePropertiesAMD)};
    vk->floats =
        (VkPhysicalDeviceFloatControlsProperties){TYPE(PhysicalDeviceFloatControlsProperties)};
    link_after(&head, &core, true), link_after(&head, &driver, true),
        link_after(&head, &vk->floats, true);
    link_after(&head, &sizes, offers(offered, "VK_EXT_subgroup_size_control"));
    link_after(&head, &dot, offers(offered, "VK_KHR_shader_integer_dot_product"));
    link_after(&head, &buffers, offers(offered, "VK_KHR_maintenance4"));
    link_after(&head, &nvidia, offers(offered, "VK_NV_shader_sm_builtins"));
    link_after(&head, &amd, offers(offered, "VK_AMD_shader_core_properties"));
    vk->GetPhysicalDeviceProperties2(physical, &head);
    for (vk->quirks = quirks; (vk->quirks->vendor && vk->quirks->vendor != basics->vendorID) ||
                              (vk->quirks->driver && vk->quirks->driver != driver.driverID);)
        vk->quirks++;

    uint32_t waves = amd.wavefrontsPerSimd / AGPU_SHARE_OF_WAVES;
    *adapter = (agpu_adapter){
        .handle = physical,
        .kind = basics->deviceType < AGPU_KINDS ? basics->deviceType : AGPU_OTHER,
        .features = features_of(vk, physical, offered, enabled),
        .threads = basics->limits.maxComputeWorkGroupInvocations,
        .shared_memory = basics->limits.maxComputeSharedMemorySize,
        .registers = waves ? amd.vgprsPerSimd / waves : vk->quirks->registers,
        .cores = nvidia.shaderSMCount,
        .binding_range = basics->limits.maxStorageBufferRange,
        .largest_buffer = MIN(core.maxMemoryAllocationSize, buffers.maxBufferSize) - AGPU_ALIGNMENT,
        .is_second_choice = vk->quirks->is_second_choice,
    };
    memcpy(adapter->name, basics->deviceName, sizeof adapter->name);
    describe_memory(vk, adapter);
    uint32_t needed = VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    vk->pins_subgroups = sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
    if ((core.subgroupSupportedOperations & needed) == needed &&
        core.subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT &&
        (vk->pins_subgroups || sizes.minSubgroupSize == sizes.maxSubgroupSize))
        adapter->subgroup =
            MIN(MAX(vk->quirks->subgroup, sizes.minSubgroupSize), sizes.maxSubgroupSize);
    // An emulated dot product is slower than none.
    if (!dot.integerDotProduct4x8BitPackedSignedAccelerated && adapter->kind != AGPU_SOFTWARE)
        adapter->features &= ~AGPU_INTEGER_DOT_PRODUCT;
    adapter->features &= ~(device->without | vk->quirks->without);
    if (adapter->features & AGPU_COOPERATIVE_MATRIX &&
        vk->GetPhysicalDeviceCooperativeMatrixPropertiesKHR)
        list_matrices(vk, adapter);
    adapter->identity = agpu_hash(basics->driverVersion, basics->pipelineCacheUUID,
                                  sizeof basics->pipelineCacheUUID);
    adapter->identity = agpu_hash(adapter->identity, core.deviceUUID, sizeof core.deviceUUID);
    offered->is_usable = basics->limits.maxPerStageDescriptorStorageBuffers >= AGPU_MOST_BINDINGS;
}

static anygpu_status load(agpu_device *device, void *instance) {
    agpu_vulkan *vk;
    TRY(NEW(vk, 1));
    device->native = vk;
    finder find = (finder)agpu_find(LOADER, "vkGetInstanceProcAddr");
    if (!find) return FAIL(NO_GPU, "no Vulkan driver is installed: %s was not found", LOADER);
    VkApplicationInfo application = {TYPE(ApplicationInfo), .pEngineName = "anygpu",
                                     .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {TYPE(InstanceCreateInfo), .pApplicationInfo = &application};
    if (!instance &&
        ((PFN_vkCreateInstance)find(NULL, "vkCreateInstance"))(&info, NULL, &instance) < 0)
        return FAIL(NO_GPU, "no Vulkan driver works");
    vk->instance = instance;
    INSTANCE_FUNCTIONS(FROM_INSTANCE)
    return vk->GetPhysicalDeviceProperties2 ? ANYGPU_OK
                                            : FAIL(NO_GPU, "Vulkan is older than version 1.2");
}

anygpu_status agpu_vulkan_list(agpu_device *device, agpu_adapter *adapters, size_t *count) {
    TRY(load(device, NULL));
    agpu_vulkan *vk = device->native;
    void *physical[AGPU_MOST_ADAPTERS];
    uint32_t found = COUNT(physical);
    TRY(CALL(EnumeratePhysicalDevices, vk->instance, &found, physical));
    offer *offered;
    TRY(NEW(offered, 0));
    UP_TO(i, found) {
        describe(device, physical[i], NULL, offered, &adapters[*count]);
        *count += offered->is_usable;
    }
    free(offered);
    return ANYGPU_OK;
}

static anygpu_status connect_to(agpu_vulkan *vk, void *logical) {
    vk->device = logical;
    finder find = (finder)(agpu_symbol)vk->GetDeviceProcAddr;
    DEVICE_FUNCTIONS(FROM_DEVICE)
    return agpu_vulkan_create_layouts(vk);
}

// With only the flags of the features that are in use.
static anygpu_status create_device(agpu_device *device, offer *offered, void **logical) {
    agpu_vulkan *vk = device->native;
    holder enabled[COUNT(holders)] = {0};
    bool is_linked[COUNT(holders)] = {true};
    const char *extensions[COUNT(holders)];
    const float priority = 1;
    VkDeviceQueueCreateInfo queue = {TYPE(DeviceQueueCreateInfo), .queueFamilyIndex = vk->family,
                                     .queueCount = 1, .pQueuePriorities = &priority};
    VkDeviceCreateInfo info = {TYPE(DeviceCreateInfo), .pNext = enabled, .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue, .ppEnabledExtensionNames = extensions};
    UP_TO(i, COUNT(holders)) enabled[i].head.sType = holders[i].type;
    UP_TO(i, COUNT(flags)) {
        uint32_t at = flags[i].holder, word = flags[i].word;
        if (!(flags[i].features ? flags[i].features & device->adapter.features
                                : offered->holders[at].words[word]))
            continue;
        enabled[at].words[word] = true;
        if (!is_linked[at] && holders[at].extension)
            extensions[info.enabledExtensionCount++] = holders[at].extension;
        link_after(enabled, &enabled[at], !is_linked[at]);
        is_linked[at] = true;
    }
    return CALL(CreateDevice, device->adapter.handle, &info, NULL, logical);
}

anygpu_status agpu_vulkan_open(agpu_device *device) {
    agpu_vulkan *vk = device->native;
    offer *offered;
    void *logical = NULL;
    TRY(NEW(offered, 0));
    describe(device, device->adapter.handle, NULL, offered, &device->adapter);
    anygpu_status status = create_device(device, offered, &logical);
    free(offered);
    TRY(status ? status : connect_to(vk, logical));
    vk->GetDeviceQueue(vk->device, vk->family, 0, &vk->queue);
    VkSemaphoreTypeCreateInfo timeline = {TYPE(SemaphoreTypeCreateInfo),
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    VkSemaphoreCreateInfo info = {TYPE(SemaphoreCreateInfo), .pNext = &timeline};
    return CREATE(Semaphore, &info, &vk->semaphore);
}

anygpu_status agpu_vulkan_adopt(agpu_device *device, const anygpu_options *options) {
    const anygpu_vulkan *given = options->vulkan;
    if (!given->instance || !given->physical_device || !given->device || !given->queue)
        return FAIL(BAD_ARGUMENT,
                    "options.vulkan needs an instance, a physical device, a device and a queue");
    TRY(load(device, given->instance));
    agpu_vulkan *vk = device->native;
    offer *offered;
    TRY(NEW(offered, 0));
    describe(device, given->physical_device, given->features ? given->features : "", offered,
             &device->adapter);
    bool is_usable = offered->is_usable;
    free(offered);
    if (!is_usable) return FAIL(NO_GPU, "the application's device is below Vulkan 1.2");
    vk->family = given->queue_family, vk->queue = given->queue;
    return connect_to(vk, given->device);
}

void agpu_vulkan_close(agpu_device *device) {
    agpu_vulkan *vk = device->native;
    if (!vk) return;
    UP_TO(i, 2)
        DESTROY(PipelineLayout, vk->layouts[i]), DESTROY(DescriptorSetLayout, vk->set_layouts[i]);
    DESTROY(Semaphore, vk->semaphore);
    if (vk->device && !device->is_adopted) vk->DestroyDevice(vk->device, NULL);
    if (vk->instance && !device->is_adopted) vk->DestroyInstance(vk->instance, NULL);
    free(vk);
    device->native = NULL;
}

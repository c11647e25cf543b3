"""The Vulkan structures that we use, named as in the specification without the `Vk`."""

from anygpu.backends.vulkan.declare import structure

ApplicationInfo = structure(
    "ApplicationInfo",
    0,
    "ptr pApplicationName; u32 applicationVersion; ptr pEngineName; u32 engineVersion apiVersion",
)
InstanceCreateInfo = structure(
    "InstanceCreateInfo",
    1,
    "u32 flags; ptr pApplicationInfo; u32 enabledLayerCount; ptr ppEnabledLayerNames; u32 "
    "enabledExtensionCount; ptr ppEnabledExtensionNames",
)
ExtensionProperties = structure(
    "ExtensionProperties", None, "char extensionName[256]; u32 specVersion"
)
DebugUtilsMessengerCallbackDataEXT = structure(
    "DebugUtilsMessengerCallbackDataEXT",
    1000128003,
    "u32 flags; ptr pMessageIdName; i32 messageIdNumber; ptr pMessage; u32 queueLabelCount; ptr "
    "pQueueLabels; u32 cmdBufLabelCount; ptr pCmdBufLabels; u32 objectCount; ptr pObjects",
)
DebugUtilsMessengerCreateInfoEXT = structure(
    "DebugUtilsMessengerCreateInfoEXT",
    1000128004,
    "u32 flags messageSeverity messageType; ptr pfnUserCallback pUserData",
)
DebugUtilsLabelEXT = structure("DebugUtilsLabelEXT", 1000128002, "ptr pLabelName; f32 color[4]")
PhysicalDeviceLimits = structure(
    "PhysicalDeviceLimits",
    None,
    "u32 _[7] maxStorageBufferRange _[3]; u64 _[2]; u32 _[3] maxPerStageDescriptorStorageBuffers "
    "_[34] maxComputeSharedMemorySize _[3] maxComputeWorkGroupInvocations "
    "maxComputeWorkGroupSize[3] _[13]; size minMemoryMapAlignment; u64 _[3]; u32 _[22]; "
    "f32 timestampPeriod; u32 _[12]; u64 _[2] nonCoherentAtomSize",
)
PhysicalDeviceSparseProperties = structure("PhysicalDeviceSparseProperties", None, "u32 _[5]")
PhysicalDeviceProperties = structure(
    "PhysicalDeviceProperties",
    None,
    "u32 apiVersion driverVersion vendorID deviceID deviceType; char deviceName[256]; u8 "
    "pipelineCacheUUID[16]; PhysicalDeviceLimits limits; PhysicalDeviceSparseProperties "
    "sparseProperties",
)
PhysicalDeviceProperties2 = structure(
    "PhysicalDeviceProperties2", 1000059001, "PhysicalDeviceProperties properties"
)
PhysicalDeviceVulkan11Properties = structure(
    "PhysicalDeviceVulkan11Properties",
    50,
    "u8 deviceUUID[16] driverUUID[16] deviceLUID[8]; u32 deviceNodeMask deviceLUIDValid "
    "subgroupSize subgroupSupportedStages subgroupSupportedOperations "
    "subgroupQuadOperationsInAllStages pointClippingBehavior maxMultiviewViewCount "
    "maxMultiviewInstanceIndex protectedNoFault maxPerSetDescriptors; u64 maxMemoryAllocationSize",
)
PhysicalDeviceDriverProperties = structure(
    "PhysicalDeviceDriverProperties",
    1000196000,
    "u32 driverID; char driverName[256] driverInfo[256]; u8 conformanceVersion[4]",
)
PhysicalDeviceFloatControlsProperties = structure(
    "PhysicalDeviceFloatControlsProperties",
    1000197000,
    "u32 denormBehaviorIndependence roundingModeIndependence "
    + " ".join(
        f"shader{mode}Float{width}"
        for mode in (
            *("SignedZeroInfNanPreserve", "DenormPreserve", "DenormFlushToZero"),
            *("RoundingModeRTE", "RoundingModeRTZ"),
        )
        for width in (16, 32, 64)
    ),
)
PhysicalDeviceMaintenance4Properties = structure(
    "PhysicalDeviceMaintenance4Properties", 1000413001, "u64 maxBufferSize"
)
PhysicalDeviceSubgroupSizeControlProperties = structure(
    "PhysicalDeviceSubgroupSizeControlProperties",
    1000225000,
    "u32 minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages",
)
PhysicalDeviceShaderSMBuiltinsPropertiesNV = structure(
    "PhysicalDeviceShaderSMBuiltinsPropertiesNV", 1000154001, "u32 shaderSMCount shaderWarpsPerSM"
)
PhysicalDeviceShaderCorePropertiesAMD = structure(
    "PhysicalDeviceShaderCorePropertiesAMD",
    1000185000,
    "u32 shaderEngineCount shaderArraysPerEngineCount computeUnitsPerShaderArray _ "
    "wavefrontsPerSimd _[5] vgprsPerSimd _[3]",
)
PhysicalDeviceFeatures = structure(
    "PhysicalDeviceFeatures", None, "u32 _[39] shaderFloat64 shaderInt64 shaderInt16 _[13]"
)
PhysicalDeviceFeatures2 = structure(
    "PhysicalDeviceFeatures2", 1000059000, "PhysicalDeviceFeatures features"
)
PhysicalDeviceVulkan11Features = structure(
    "PhysicalDeviceVulkan11Features",
    49,
    "u32 storageBuffer16BitAccess uniformAndStorageBuffer16BitAccess _[10]",
)
PhysicalDeviceVulkan12Features = structure(
    "PhysicalDeviceVulkan12Features",
    51,
    "u32 _[2] storageBuffer8BitAccess uniformAndStorageBuffer8BitAccess _[3] shaderFloat16 "
    "shaderInt8 _[28] timelineSemaphore bufferDeviceAddress _[2] vulkanMemoryModel "
    "vulkanMemoryModelDeviceScope _[4]",
)
PhysicalDeviceSubgroupSizeControlFeatures = structure(
    "PhysicalDeviceSubgroupSizeControlFeatures",
    1000225002,
    "u32 subgroupSizeControl computeFullSubgroups",
)
PhysicalDeviceCooperativeMatrixFeaturesKHR = structure(
    "PhysicalDeviceCooperativeMatrixFeaturesKHR",
    1000506000,
    "u32 cooperativeMatrix cooperativeMatrixRobustBufferAccess",
)
PhysicalDeviceShaderBfloat16FeaturesKHR = structure(
    "PhysicalDeviceShaderBfloat16FeaturesKHR",
    1000141000,
    "u32 shaderBFloat16Type shaderBFloat16DotProduct shaderBFloat16CooperativeMatrix",
)
CooperativeMatrixPropertiesKHR = structure(
    "CooperativeMatrixPropertiesKHR",
    1000506001,
    "u32 MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope",
)
MemoryType = structure("MemoryType", None, "u32 propertyFlags heapIndex")
MemoryHeap = structure("MemoryHeap", None, "u64 size; u32 flags")
PhysicalDeviceMemoryProperties = structure(
    "PhysicalDeviceMemoryProperties",
    None,
    "u32 memoryTypeCount; MemoryType memoryTypes[32]; u32 memoryHeapCount; MemoryHeap "
    "memoryHeaps[16]",
)
PhysicalDeviceMemoryProperties2 = structure(
    "PhysicalDeviceMemoryProperties2", 1000059006, "PhysicalDeviceMemoryProperties memoryProperties"
)
PhysicalDeviceMemoryBudgetPropertiesEXT = structure(
    "PhysicalDeviceMemoryBudgetPropertiesEXT", 1000237000, "u64 heapBudget[16] heapUsage[16]"
)
QueueFamilyProperties = structure(
    "QueueFamilyProperties",
    None,
    "u32 queueFlags queueCount timestampValidBits minImageTransferGranularity[3]",
)
DeviceQueueCreateInfo = structure(
    "DeviceQueueCreateInfo", 2, "u32 flags queueFamilyIndex queueCount; ptr pQueuePriorities"
)
DeviceQueueGlobalPriorityCreateInfo = structure(
    "DeviceQueueGlobalPriorityCreateInfo", 1000174000, "u32 globalPriority"
)
DeviceCreateInfo = structure(
    "DeviceCreateInfo",
    3,
    "u32 flags queueCreateInfoCount; ptr pQueueCreateInfos; u32 enabledLayerCount; ptr "
    "ppEnabledLayerNames; u32 enabledExtensionCount; ptr ppEnabledExtensionNames pEnabledFeatures",
)
BufferCreateInfo = structure(
    "BufferCreateInfo",
    12,
    "u32 flags; u64 size; u32 usage sharingMode queueFamilyIndexCount; ptr pQueueFamilyIndices",
)
MemoryRequirements = structure("MemoryRequirements", None, "u64 size alignment; u32 memoryTypeBits")
MemoryAllocateFlagsInfo = structure("MemoryAllocateFlagsInfo", 1000060000, "u32 flags deviceMask")
MemoryAllocateInfo = structure("MemoryAllocateInfo", 5, "u64 allocationSize; u32 memoryTypeIndex")
ExternalMemoryBufferCreateInfo = structure(
    "ExternalMemoryBufferCreateInfo", 1000072000, "u32 handleTypes"
)
ImportMemoryHostPointerInfoEXT = structure(
    "ImportMemoryHostPointerInfoEXT", 1000178000, "u32 handleType; ptr pHostPointer"
)
MemoryHostPointerPropertiesEXT = structure(
    "MemoryHostPointerPropertiesEXT", 1000178001, "u32 memoryTypeBits"
)
BufferDeviceAddressInfo = structure("BufferDeviceAddressInfo", 1000244001, "u64 buffer")
DescriptorSetLayoutBinding = structure(
    "DescriptorSetLayoutBinding",
    None,
    "u32 binding descriptorType descriptorCount stageFlags; ptr pImmutableSamplers",
)
DescriptorSetLayoutCreateInfo = structure(
    "DescriptorSetLayoutCreateInfo", 32, "u32 flags bindingCount; ptr pBindings"
)
DescriptorPoolSize = structure("DescriptorPoolSize", None, "u32 type descriptorCount")
DescriptorPoolCreateInfo = structure(
    "DescriptorPoolCreateInfo", 33, "u32 flags maxSets poolSizeCount; ptr pPoolSizes"
)
DescriptorSetAllocateInfo = structure(
    "DescriptorSetAllocateInfo", 34, "u64 descriptorPool; u32 descriptorSetCount; ptr pSetLayouts"
)
DescriptorBufferInfo = structure("DescriptorBufferInfo", None, "u64 buffer offset range")
WriteDescriptorSet = structure(
    "WriteDescriptorSet",
    35,
    "u64 dstSet; u32 dstBinding dstArrayElement descriptorCount descriptorType; ptr pImageInfo "
    "pBufferInfo pTexelBufferView",
)
PipelineLayoutCreateInfo = structure(
    "PipelineLayoutCreateInfo",
    30,
    "u32 flags setLayoutCount; ptr pSetLayouts; u32 pushConstantRangeCount; ptr "
    "pPushConstantRanges",
)
ShaderModuleCreateInfo = structure(
    "ShaderModuleCreateInfo", 16, "u32 flags; size codeSize; ptr pCode"
)
SpecializationMapEntry = structure(
    "SpecializationMapEntry", None, "u32 constantID offset; size size"
)
SpecializationInfo = structure(
    "SpecializationInfo", None, "u32 mapEntryCount; ptr pMapEntries; size dataSize; ptr pData"
)
PipelineShaderStageRequiredSubgroupSizeCreateInfo = structure(
    "PipelineShaderStageRequiredSubgroupSizeCreateInfo", 1000225001, "u32 requiredSubgroupSize"
)
PipelineShaderStageCreateInfo = structure(
    "PipelineShaderStageCreateInfo",
    18,
    "u32 flags stage; u64 module; ptr pName pSpecializationInfo",
)
ComputePipelineCreateInfo = structure(
    "ComputePipelineCreateInfo",
    29,
    "u32 flags; PipelineShaderStageCreateInfo stage; u64 layout basePipelineHandle; i32 "
    "basePipelineIndex",
)
PipelineCacheCreateInfo = structure(
    "PipelineCacheCreateInfo", 17, "u32 flags; size initialDataSize; ptr pInitialData"
)
CommandPoolCreateInfo = structure("CommandPoolCreateInfo", 39, "u32 flags queueFamilyIndex")
CommandBufferAllocateInfo = structure(
    "CommandBufferAllocateInfo", 40, "u64 commandPool; u32 level commandBufferCount"
)
CommandBufferBeginInfo = structure("CommandBufferBeginInfo", 42, "u32 flags; ptr pInheritanceInfo")
CommandBufferInheritanceInfo = structure(
    "CommandBufferInheritanceInfo", 41, "u64 renderPass; u32 subpass; u64 framebuffer; u32 _[3]"
)
MemoryBarrier = structure("MemoryBarrier", 46, "u32 srcAccessMask dstAccessMask")
ImageMemoryBarrier = structure(
    "ImageMemoryBarrier",
    45,
    "u32 srcAccessMask dstAccessMask oldLayout newLayout srcQueueFamilyIndex dstQueueFamilyIndex; "
    "u64 image; u32 aspectMask baseMipLevel levelCount baseArrayLayer layerCount",
)
BufferImageCopy = structure(
    "BufferImageCopy",
    None,
    "u64 bufferOffset; u32 bufferRowLength bufferImageHeight aspectMask mipLevel baseArrayLayer "
    "layerCount; i32 imageOffset[3]; u32 width height depth",
)
BufferCopy = structure("BufferCopy", None, "u64 srcOffset dstOffset size")
QueryPoolCreateInfo = structure(
    "QueryPoolCreateInfo", 11, "u32 flags queryType queryCount pipelineStatistics"
)
SemaphoreTypeCreateInfo = structure(
    "SemaphoreTypeCreateInfo", 1000207002, "u32 semaphoreType; u64 initialValue"
)
SemaphoreCreateInfo = structure("SemaphoreCreateInfo", 9, "u32 flags")
SemaphoreWaitInfo = structure(
    "SemaphoreWaitInfo", 1000207004, "u32 flags semaphoreCount; ptr pSemaphores pValues"
)
TimelineSemaphoreSubmitInfo = structure(
    "TimelineSemaphoreSubmitInfo",
    1000207003,
    "u32 waitSemaphoreValueCount; ptr pWaitSemaphoreValues; u32 signalSemaphoreValueCount; ptr "
    "pSignalSemaphoreValues",
)
SubmitInfo = structure(
    "SubmitInfo",
    4,
    "u32 waitSemaphoreCount; ptr pWaitSemaphores pWaitDstStageMask; u32 commandBufferCount; ptr "
    "pCommandBuffers; u32 signalSemaphoreCount; ptr pSignalSemaphores",
)
PhysicalDeviceShaderIntegerDotProductFeatures = structure(
    "PhysicalDeviceShaderIntegerDotProductFeatures", 1000280000, "u32 shaderIntegerDotProduct"
)
PhysicalDeviceShaderIntegerDotProductProperties = structure(
    "PhysicalDeviceShaderIntegerDotProductProperties",
    1000280001,
    "u32 _[4] integerDotProduct4x8BitPackedSignedAccelerated _[25]",
)
PhysicalDevicePipelineExecutablePropertiesFeaturesKHR = structure(
    "PhysicalDevicePipelineExecutablePropertiesFeaturesKHR",
    1000269000,
    "u32 pipelineExecutableInfo",
)
PipelineExecutableInfoKHR = structure(
    "PipelineExecutableInfoKHR", 1000269003, "u64 pipeline; u32 executableIndex"
)
PipelineExecutableStatisticKHR = structure(
    "PipelineExecutableStatisticKHR",
    1000269004,
    "char name[256] description[256]; u32 format; u64 value",
)

// Vulkan's buffers, command buffers and submissions.

#include "anygpu_vulkan.h"

enum {
    LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    MAPPED = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
};

// The flags that each kind of memory would best have, and then those that it can do with.
static const uint32_t preferences[][4] = {
    [AGPU_DEVICE] = {LOCAL, LOCAL | MAPPED, LOCAL | MAPPED | CACHED, LOCAL | MAPPED | CACHED},
    [AGPU_MAPPED_DEVICE] = {LOCAL | MAPPED, LOCAL | MAPPED | CACHED, LOCAL | MAPPED,
                            LOCAL | MAPPED},
    [AGPU_UPLOAD] = {MAPPED | CACHED, MAPPED, LOCAL | MAPPED | CACHED, LOCAL | MAPPED},
    [AGPU_READBACK] = {MAPPED | CACHED, LOCAL | MAPPED | CACHED, MAPPED, LOCAL | MAPPED},
};

static void locate_buffer(agpu_device *device, agpu_buffer *buffer) {
    agpu_vulkan *vk = device->native;
    VkBufferDeviceAddressInfo info = {TYPE(BufferDeviceAddressInfo), .buffer = buffer->handle};
    if (device->adapter.features & AGPU_DEVICE_ADDRESSES)
        buffer->address = vk->GetBufferDeviceAddress(vk->device, &info);
}

static anygpu_status allocate_memory(agpu_device *device, agpu_buffer *buffer, agpu_memory kind) {
    agpu_vulkan *vk = device->native;
    VkMemoryRequirements needs;
    vk->GetBufferMemoryRequirements(vk->device, buffer->handle, &needs);
    VkMemoryAllocateFlagsInfo flags = {TYPE(MemoryAllocateFlagsInfo),
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo info = {TYPE(MemoryAllocateInfo), .allocationSize = needs.size};
    if (device->adapter.features & AGPU_DEVICE_ADDRESSES) info.pNext = &flags;
    UP_TO(i, COUNT(*preferences))
        for (uint32_t type = 0; type < vk->memory.memoryTypeCount; type++) {
            VkMemoryType offered = vk->memory.memoryTypes[info.memoryTypeIndex = type];
            if (!(needs.memoryTypeBits >> type & 1) ||
                offered.propertyFlags != preferences[kind][i] ||
                needs.size > vk->memory.memoryHeaps[offered.heapIndex].size)
                continue;
            anygpu_status status = CALL(AllocateMemory, vk->device, &info, NULL, &buffer->memory);
            if (status != ANYGPU_OUT_OF_MEMORY) return status;
            buffer->memory = 0;
        }
    // An integrated GPU may call only a small part of the memory that it can use its own.
    if (agpu_shares_memory(&device->adapter) && kind < AGPU_UPLOAD)
        return allocate_memory(device, buffer, AGPU_UPLOAD);
    return FAIL(OUT_OF_MEMORY, "out of memory: the device has no room for %llu more bytes",
                (agpu_large)needs.size);
}

static anygpu_status create_buffer(agpu_device *device, agpu_buffer *buffer) {
    agpu_vulkan *vk = device->native;
    VkBufferCreateInfo info = {TYPE(BufferCreateInfo), .size = buffer->size};
    info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    if (device->adapter.features & AGPU_DEVICE_ADDRESSES)
        info.usage |= VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
    TRY(CREATE(Buffer, &info, &buffer->handle));
    TRY(allocate_memory(device, buffer, buffer->kind));
    TRY(CALL(BindBufferMemory, vk->device, buffer->handle, buffer->memory, 0));
    locate_buffer(device, buffer);
    return buffer->kind == AGPU_DEVICE
               ? ANYGPU_OK
               : CALL(MapMemory, vk->device, buffer->memory, 0, buffer->size, 0, &buffer->mapped);
}

static void destroy_buffer(agpu_device *device, agpu_buffer *buffer) {
    agpu_vulkan *vk = device->native;
    DESTROY(Buffer, buffer->handle);
    if (buffer->memory) vk->FreeMemory(vk->device, buffer->memory, NULL);
}

static void destroy_pipeline(agpu_device *device, uint64_t pipeline) {
    agpu_vulkan *vk = device->native;
    DESTROY(Pipeline, pipeline);
}

// Kernels with addresses share one descriptor set, and each of the others has its own.
static anygpu_status reserve(agpu_stream *stream, agpu_recording *recording) {
    agpu_vulkan *vk = stream->device->native;
    UP_TO(i, stream->count) {
        const agpu_command *command = &stream->commands[i];
        if (command->action != AGPU_DISPATCH || recording->descriptors[command->is_addressed])
            continue;
        uint32_t sets = command->is_addressed ? 1 : AGPU_MOST_COMMANDS;
        VkDescriptorPoolSize sizes[] = {
            {VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, sets},
            {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, sets * AGPU_MOST_BINDINGS}};
        VkDescriptorPoolCreateInfo info = {TYPE(DescriptorPoolCreateInfo), .maxSets = sets,
                                           .poolSizeCount = COUNT(sizes), .pPoolSizes = sizes};
        TRY(CREATE(DescriptorPool, &info, &recording->descriptors[command->is_addressed]));
    }
    if (stream->is_foreign || recording->commands) return ANYGPU_OK;
    VkCommandPoolCreateInfo pool = {TYPE(CommandPoolCreateInfo), .queueFamilyIndex = vk->family};
    if (!recording->pool) TRY(CREATE(CommandPool, &pool, &recording->pool));
    VkCommandBufferAllocateInfo info = {TYPE(CommandBufferAllocateInfo),
                                        .commandPool = recording->pool, .commandBufferCount = 1};
    return CALL(AllocateCommandBuffers, vk->device, &info, &recording->commands);
}

static void destroy_recording(agpu_device *device, agpu_recording *recording) {
    agpu_vulkan *vk = device->native;
    DESTROY(CommandPool, recording->pool);
    UP_TO(i, 2) DESTROY(DescriptorPool, recording->descriptors[i]);
}

typedef struct {
    uint32_t stages, writes, accesses;
} scope;

static const scope SHADER = {VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_WRITE_BIT,
                             VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
static const scope OURS = {VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT,
                           VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT,
                           VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT |
                               VK_ACCESS_UNIFORM_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT |
                               VK_ACCESS_TRANSFER_WRITE_BIT};
static const scope ANYONES = {VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_ACCESS_MEMORY_WRITE_BIT,
                              VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
static const scope HOST = {VK_PIPELINE_STAGE_HOST_BIT, 0, VK_ACCESS_HOST_READ_BIT};

static void barrier(agpu_vulkan *vk, void *commands, scope before, scope after) {
    VkMemoryBarrier memory = {TYPE(MemoryBarrier), .srcAccessMask = before.writes,
                              .dstAccessMask = after.accesses};
    vk->CmdPipelineBarrier(commands, before.stages, after.stages, 0, 1, &memory, 0, NULL, 0, NULL);
}

static void change_layout(agpu_vulkan *vk, void *commands, uint64_t image, uint32_t from,
                          uint32_t to) {
    VkImageMemoryBarrier change = {TYPE(ImageMemoryBarrier),
                                   .srcAccessMask = ANYONES.writes,
                                   .dstAccessMask = ANYONES.accesses,
                                   .oldLayout = from,
                                   .newLayout = to,
                                   .srcQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
                                   .dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
                                   .image = image,
                                   .aspectMask = VK_IMAGE_ASPECT_COLOR_BIT,
                                   .levelCount = 1,
                                   .layerCount = 1};
    vk->CmdPipelineBarrier(commands, ANYONES.stages, ANYONES.stages, 0, 0, NULL, 0, NULL, 1,
                           &change);
}

static void copy_image(agpu_vulkan *vk, void *commands, const agpu_command *command) {
    bool reads = command->action == AGPU_READ_TEXTURE;
    uint64_t image = command->object, buffer = command->spans[0].buffer->handle;
    uint32_t layout =
        reads ? VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL : VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL;
    VkBufferImageCopy region = {.bufferOffset = command->spans[0].offset,
                                .aspectMask = VK_IMAGE_ASPECT_COLOR_BIT,
                                .layerCount = 1,
                                .width = command->grid[0],
                                .height = command->grid[1],
                                .depth = 1};
    // All of an output is replaced, and it may never have had a layout.
    change_layout(vk, commands, image, reads ? command->parameters : VK_IMAGE_LAYOUT_UNDEFINED,
                  layout);
    if (reads)
        vk->CmdCopyImageToBuffer(commands, image, layout, buffer, 1, &region);
    else
        vk->CmdCopyBufferToImage(commands, buffer, image, layout, 1, &region);
    change_layout(vk, commands, image, layout, command->parameters);
}

static anygpu_status create_set(agpu_stream *stream, uint64_t pool, const agpu_command *command,
                                uint64_t *set) {
    agpu_vulkan *vk = stream->device->native;
    VkDescriptorSetAllocateInfo info = {TYPE(DescriptorSetAllocateInfo), .descriptorPool = pool,
                                        .descriptorSetCount = 1,
                                        .pSetLayouts = &vk->set_layouts[command->is_addressed]};
    TRY(CALL(AllocateDescriptorSets, vk->device, &info, set));
    VkDescriptorBufferInfo windows[1 + AGPU_MOST_BINDINGS];
    VkWriteDescriptorSet writes[COUNT(windows)];
    for (uint32_t i = 0; i <= command->bindings; i++) {
        agpu_span span =
            i ? command->spans[i - 1] : (agpu_span){stream->parameters, 0, AGPU_PARAMETER_BYTES};
        windows[i] = (VkDescriptorBufferInfo){span.buffer->handle, span.offset, span.size};
        writes[i] =
            (VkWriteDescriptorSet){TYPE(WriteDescriptorSet),
                                   .dstSet = *set,
                                   .dstBinding = i,
                                   .descriptorCount = 1,
                                   .pBufferInfo = &windows[i],
                                   .descriptorType = i ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
                                                       : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC};
    }
    vk->UpdateDescriptorSets(vk->device, 1 + command->bindings, writes, 0, NULL);
    return ANYGPU_OK;
}

static anygpu_status encode(agpu_stream *stream, agpu_recording *recording, void *foreign) {
    agpu_vulkan *vk = stream->device->native;
    void *commands = foreign ? foreign : recording->commands;
    UP_TO(i, 2)
        if (recording->descriptors[i])
            TRY(CALL(ResetDescriptorPool, vk->device, recording->descriptors[i], 0));
    if (!foreign) {
        TRY(CALL(ResetCommandPool, vk->device, recording->pool, 0));
        TRY(CALL(BeginCommandBuffer, commands,
                 &(VkCommandBufferBeginInfo){TYPE(CommandBufferBeginInfo)}));
    }
    bool is_adopted = stream->device->is_adopted;
    uint64_t sets[2] = {0, 0};
    barrier(vk, commands, is_adopted ? ANYONES : OURS, OURS);
    UP_TO(i, stream->count) {
        const agpu_command *command = &stream->commands[i];
        // Parts of one tensor share a descriptor, so an application's validation layer would take
        // independent commands for a race.
        if (command->barrier == AGPU_FULL_BARRIER ||
            (is_adopted && i && (command->bindings || command[-1].bindings)))
            barrier(vk, commands, OURS, OURS);
        else if (command->barrier)
            barrier(vk, commands, SHADER, SHADER);
        if (command->action == AGPU_COPY) {
            const agpu_span *spans = command->spans;
            VkBufferCopy region = {spans[0].offset, spans[1].offset, spans[0].size};
            vk->CmdCopyBuffer(commands, spans[0].buffer->handle, spans[1].buffer->handle, 1,
                              &region);
        } else if (command->action != AGPU_DISPATCH) {
            copy_image(vk, commands, command);
        } else {
            uint32_t kind = command->is_addressed, offset = command->parameters;
            if (!kind || !sets[kind])
                TRY(create_set(stream, recording->descriptors[kind], command, &sets[kind]));
            vk->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, command->object);
            vk->CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, vk->layouts[kind],
                                      0, 1, &sets[kind], 1, &offset);
            vk->CmdDispatch(commands, command->grid[0], command->grid[1], command->grid[2]);
        }
    }
    if (is_adopted) barrier(vk, commands, OURS, ANYONES);
    barrier(vk, commands, OURS, HOST);
    return foreign ? ANYGPU_OK : CALL(EndCommandBuffer, commands);
}

static anygpu_status submit(agpu_device *device, agpu_recording *recording) {
    agpu_vulkan *vk = device->native;
    vk->submitted++;
    VkTimelineSemaphoreSubmitInfo timeline = {TYPE(TimelineSemaphoreSubmitInfo),
                                              .signalSemaphoreValueCount = 1,
                                              .pSignalSemaphoreValues = &vk->submitted};
    VkSubmitInfo info = {TYPE(SubmitInfo), .commandBufferCount = 1,
                         .pCommandBuffers = &recording->commands,
                         .pSignalSemaphores = &vk->semaphore};
    if (vk->semaphore) info.pNext = &timeline, info.signalSemaphoreCount = 1;
    return CALL(QueueSubmit, vk->queue, 1, &info, 0);
}

// An application need not have enabled timeline semaphores, so on its queue this waits for all.
static anygpu_status wait_for(agpu_device *device, double seconds, bool *has_ended) {
    agpu_vulkan *vk = device->native;
    if (!vk->semaphore) return *has_ended = true, CALL(QueueWaitIdle, vk->queue);
    VkSemaphoreWaitInfo info = {TYPE(SemaphoreWaitInfo), .semaphoreCount = 1,
                                .pSemaphores = &vk->semaphore, .pValues = &vk->submitted};
    uint64_t reached = 0;
    if (seconds > 0) TRY(CALL(WaitSemaphores, vk->device, &info, (uint64_t)(seconds * 1e9)));
    TRY(CALL(GetSemaphoreCounterValue, vk->device, vk->semaphore, &reached));
    *has_ended = reached == vk->submitted;
    // Windows ends all waits thus when it resets a GPU.
    return reached > vk->submitted
               ? FAIL(DEVICE_LOST, "the device was lost: the system has reset it")
               : ANYGPU_OK;
}

const agpu_backend agpu_vulkan_backend = {.api = AGPU_VULKAN,
                                          .row_alignment = 1,
                                          .name = "vulkan",
                                          .title = "Vulkan",
                                          .list = agpu_vulkan_list,
                                          .open = agpu_vulkan_open,
                                          .adopt = agpu_vulkan_adopt,
                                          .close = agpu_vulkan_close,
                                          .create_buffer = create_buffer,
                                          .locate_buffer = locate_buffer,
                                          .destroy_buffer = destroy_buffer,
                                          .create_pipeline = agpu_vulkan_create_pipeline,
                                          .destroy_pipeline = destroy_pipeline,
                                          .reserve = reserve,
                                          .encode = encode,
                                          .destroy_recording = destroy_recording,
                                          .submit = submit,
                                          .wait = wait_for};

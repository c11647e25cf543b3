// A renderer's frames, each upscaled inside its own command buffer:
// frame_vulkan WEIGHTS PICTURE.ppm OUTPUT.ppm [FRAMES]
//
// Copies stand for drawing and presenting, so that it needs no window.

#include <vulkan/vulkan.h>

#include <chrono>
#include <cstring>
#include <iostream>

#include "anygpu.hpp"
#include "picture.hpp"
#include "upscaler.h"

constexpr uint32_t IN_FLIGHT = 2;

static void require(VkResult result) {
    if (result < 0) throw std::runtime_error("Vulkan's error " + std::to_string(result));
}

struct Renderer {
    VkInstance instance;
    VkPhysicalDevice physical;
    VkDevice device;
    VkQueue queue;
    uint32_t family = 0;
    std::string features;
    std::vector<VkDeviceMemory> memories;

    // It enables all the features that it knows anygpu to use. With none, anygpu still runs.
    Renderer() {
        VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
        application.apiVersion = VK_API_VERSION_1_2;
        VkInstanceCreateInfo start{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0,
                                   &application};
        require(vkCreateInstance(&start, nullptr, &instance));
        uint32_t count = 1;
        require(vkEnumeratePhysicalDevices(instance, &count, &physical));
        VkQueueFamilyProperties families[16];
        vkGetPhysicalDeviceQueueFamilyProperties(physical, &(count = 16), families);
        while (!(families[family].queueFlags & VK_QUEUE_GRAPHICS_BIT)) family++;

        VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
        VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                             &v12};
        VkPhysicalDeviceFeatures2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
        vkGetPhysicalDeviceFeatures2(physical, &all);
        all.features.robustBufferAccess = VK_FALSE; // which slows kernels
#define NOTE(holder, flag) features += holder.flag ? #flag " " : ""
        NOTE(all.features, shaderInt64), NOTE(all.features, shaderInt16);
        NOTE(v11, storageBuffer16BitAccess), NOTE(v12, storageBuffer8BitAccess);
        NOTE(v12, shaderFloat16), NOTE(v12, shaderInt8), NOTE(v12, bufferDeviceAddress);

        float priority = 1;
        VkDeviceQueueCreateInfo queues{
            VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, family, 1, &priority};
        VkDeviceCreateInfo info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &all, 0, 1, &queues};
        require(vkCreateDevice(physical, &info, nullptr, &device));
        vkGetDeviceQueue(device, family, 0, &queue);
    }

    ~Renderer() {
        for (VkDeviceMemory memory : memories) vkFreeMemory(device, memory, nullptr);
        vkDestroyDevice(device, nullptr);
        vkDestroyInstance(instance, nullptr);
    }

    VkDeviceMemory allocate(VkMemoryRequirements needs, VkMemoryPropertyFlags wanted) {
        VkPhysicalDeviceMemoryProperties offered;
        vkGetPhysicalDeviceMemoryProperties(physical, &offered);
        VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, nullptr, needs.size};
        uint32_t &type = info.memoryTypeIndex;
        while (!(needs.memoryTypeBits >> type & 1) ||
               wanted & ~offered.memoryTypes[type].propertyFlags)
            type++;
        require(vkAllocateMemory(device, &info, nullptr, &memories.emplace_back()));
        return memories.back();
    }

    VkImage image(uint32_t width, uint32_t height) {
        VkImageCreateInfo info{VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
                               nullptr,
                               0,
                               VK_IMAGE_TYPE_2D,
                               VK_FORMAT_R8G8B8A8_UNORM,
                               {width, height, 1},
                               1,
                               1,
                               VK_SAMPLE_COUNT_1_BIT};
        info.usage = VK_IMAGE_USAGE_TRANSFER_SRC_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT;
        VkImage made;
        VkMemoryRequirements needs;
        require(vkCreateImage(device, &info, nullptr, &made));
        vkGetImageMemoryRequirements(device, made, &needs);
        require(vkBindImageMemory(device, made,
                                  allocate(needs, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT), 0));
        return made;
    }

    VkBuffer buffer(size_t size, void **mapped) {
        VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, nullptr, 0, size,
                                VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                    VK_BUFFER_USAGE_TRANSFER_DST_BIT};
        VkBuffer made;
        VkMemoryRequirements needs;
        require(vkCreateBuffer(device, &info, nullptr, &made));
        vkGetBufferMemoryRequirements(device, made, &needs);
        VkDeviceMemory memory = allocate(needs, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
                                                    VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
        require(vkBindBufferMemory(device, made, memory, 0));
        require(vkMapMemory(device, memory, 0, size, 0, mapped));
        return made;
    }
};

static VkBufferImageCopy all_of(uint32_t width, uint32_t height) {
    return {0, 0, 0, {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1}, {}, {width, height, 1}};
}

static void draw(VkCommandBuffer commands, VkBuffer scene, VkImage image, const Picture &picture) {
    VkImageMemoryBarrier start{VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
                               nullptr,
                               0,
                               VK_ACCESS_TRANSFER_WRITE_BIT,
                               VK_IMAGE_LAYOUT_UNDEFINED,
                               VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL,
                               0,
                               0,
                               image,
                               {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1}};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                         VK_PIPELINE_STAGE_TRANSFER_BIT, 0, 0, nullptr, 0, nullptr, 1, &start);
    VkBufferImageCopy region = all_of(picture.width, picture.height);
    vkCmdCopyBufferToImage(commands, scene, image, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, 1,
                           &region);
}

static void present(VkCommandBuffer commands, VkImage image, VkBuffer screen,
                    const Picture &picture) {
    VkBufferImageCopy region = all_of(2 * picture.width, 2 * picture.height);
    vkCmdCopyImageToBuffer(commands, image, VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL, screen, 1,
                           &region);
    VkMemoryBarrier seen{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_TRANSFER_WRITE_BIT,
                         VK_ACCESS_HOST_READ_BIT};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                         &seen, 0, nullptr, 0, nullptr);
}

int main(int count, char **arguments) try {
    if (count < 4)
        throw std::runtime_error("usage: frame_vulkan WEIGHTS PICTURE.ppm OUTPUT.ppm [FRAMES]");
    Picture picture = read_picture(arguments[2]);
    Renderer renderer;
    VkDevice device = renderer.device;
    void *drawn, *shown;
    VkBuffer scene = renderer.buffer(picture.rgba.size(), &drawn),
             screen = renderer.buffer(4 * picture.rgba.size(), &shown);
    std::memcpy(drawn, picture.rgba.data(), picture.rgba.size());
    VkImage small = renderer.image(picture.width, picture.height),
            large = renderer.image(2 * picture.width, 2 * picture.height);

    VkCommandPool pool;
    VkCommandPoolCreateInfo pooling{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, nullptr,
                                    VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                    renderer.family};
    require(vkCreateCommandPool(device, &pooling, nullptr, &pool));
    VkCommandBuffer commands[IN_FLIGHT];
    VkCommandBufferAllocateInfo each{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, pool,
                                     VK_COMMAND_BUFFER_LEVEL_PRIMARY, IN_FLIGHT};
    require(vkAllocateCommandBuffers(device, &each, commands));
    VkFence fences[IN_FLIGHT];
    VkFenceCreateInfo signalled{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO, nullptr,
                                VK_FENCE_CREATE_SIGNALED_BIT};
    for (VkFence &fence : fences) require(vkCreateFence(device, &signalled, nullptr, &fence));

    // Once: anygpu adopts the device, and makes all that frames of this size need.
    anygpu_vulkan vulkan{renderer.instance, renderer.physical, device,
                         renderer.queue,    renderer.family,   renderer.features.c_str()};
    anygpu_options options{};
    options.weights = arguments[1], options.vulkan = &vulkan, options.frames = IN_FLIGHT;
    anygpu::Session upscaler(upscaler_model, options);
    std::vector<anygpu_resource> inputs(1), outputs(1);
    inputs[0] = {upscaler_input_image,
                 nullptr,
                 small,
                 0,
                 0,
                 VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL,
                 3,
                 {picture.height, picture.width, 4}};
    outputs[0] = {
        upscaler_output_upscaled, nullptr, large, 0, 0, VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL};
    upscaler.prepare(inputs, outputs);

    std::vector<double> times(count > 4 ? std::max(std::stoul(arguments[4]), 1ul) : 4);
    for (uint32_t number = 0; number < times.size(); number++) {
        uint32_t frame = number % IN_FLIGHT;
        require(vkWaitForFences(device, 1, &fences[frame], VK_TRUE, UINT64_MAX));
        require(vkResetFences(device, 1, &fences[frame]));
        upscaler.check_frame(frame);
        VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
        require(vkBeginCommandBuffer(commands[frame], &begin));
        draw(commands[frame], scene, small, picture);
        auto start = std::chrono::steady_clock::now();
        upscaler.record(commands[frame], frame, inputs, outputs);
        times[number] =
            std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
                .count();
        present(commands[frame], large, screen, picture);
        require(vkEndCommandBuffer(commands[frame]));
        VkSubmitInfo submit{
            VK_STRUCTURE_TYPE_SUBMIT_INFO, nullptr, 0, nullptr, nullptr, 1, &commands[frame]};
        require(vkQueueSubmit(renderer.queue, 1, &submit, fences[frame]));
    }
    require(vkDeviceWaitIdle(device));
    write_picture(arguments[3], static_cast<uint8_t *>(shown), 2 * picture.width,
                  2 * picture.height, 8 * size_t{picture.width});
    std::sort(times.begin(), times.end());
    std::cout << times[times.size() / 2] << " us to record a frame, on " << upscaler.device_name()
              << '\n';

    for (VkFence fence : fences) vkDestroyFence(device, fence, nullptr);
    for (VkImage image : {small, large}) vkDestroyImage(device, image, nullptr);
    for (VkBuffer buffer : {scene, screen}) vkDestroyBuffer(device, buffer, nullptr);
    vkDestroyCommandPool(device, pool, nullptr);
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}

"""A small Vulkan application, which makes its own device, images and command buffers."""

import ctypes
import os
from types import SimpleNamespace

import numpy as np

from anygpu import graphics
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import functions
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.declare import TYPES, array, strings, structure
from anygpu.backends.vulkan.flags import feature_chain
from anygpu.backends.vulkan.functions import create, instance_functions, listed
from anygpu.backends.vulkan.instance import Instance

VALIDATES = os.environ.get("ANYGPU_VALIDATE") == "1"
SYNCHRONIZATION_VALIDATION = 4
RGBA8, BGRA8 = 37, 44
GENERAL, COLOR_ATTACHMENT, TRANSFER_SRC, TRANSFER_DST = 1, 2, 6, 7
COLOR_OUTPUT_STAGE, COLOR_WRITE, IMAGE_USAGE = 0x400, 0x100, 0x1 | 0x2 | 0x10
TRANSFER, HOST = c.PIPELINE_STAGE_TRANSFER_BIT, c.PIPELINE_STAGE_HOST_BIT
BUFFER_USAGE = 0x1 | 0x2 | c.BUFFER_USAGE_STORAGE_BUFFER_BIT

SIGNATURES = {
    "GetImageMemoryRequirements": "ptr u64 ptr",
    "BindImageMemory": "ptr u64 u64 u64",
    "CmdBeginRenderPass": "ptr ptr u32",
    "CmdClearAttachments": "ptr u32 ptr u32 ptr",
    "CmdEndRenderPass": "ptr",
    "CmdBlitImage": "ptr u64 u32 u64 u32 u32 ptr u32",
    "CmdUpdateBuffer": "ptr u64 u64 u64 ptr",
    "DestroyInstance": "ptr ptr",
}
ValidationFeatures = structure(
    "ValidationFeatures", 1000247000, "u32 count; ptr enabled; u32 _; ptr _"
)
ImageInfo = structure(
    "ImageInfo",
    14,
    "u32 _ type format width height depth levels layers samples _ usage _[2]; ptr _; u32 _",
)
ViewInfo = structure(
    "ViewInfo", 15, "u32 _; u64 image; u32 type format _[4] aspect _ levels _ layers"
)
Attachment = structure("Attachment", None, "u32 _ format samples load store _[2] initial final")
Subpass = structure("Subpass", None, "u32 _[3]; ptr _; u32 count; ptr colours _ _; u32 _; ptr _")
RenderPassInfo = structure(
    "RenderPassInfo", 38, "u32 _ count; ptr attachments; u32 subpasses; ptr subpass; u32 _; ptr _"
)
FramebufferInfo = structure(
    "FramebufferInfo", 37, "u32 _; u64 renderPass; u32 count; ptr views; u32 width height layers"
)
RenderPassBegin = structure(
    "RenderPassBegin", 43, "u64 renderPass framebuffer; u32 _[2] width height _; ptr _"
)
ClearAttachment = structure("ClearAttachment", None, "u32 aspect _; f32 red green blue alpha")


class Application:
    """`choose` picks the features to enable from those that anygpu would like."""

    def __init__(self, choose=lambda wanted: wanted):
        self._made = []
        self._open_instance()
        vk = self.instance.vk
        self.physical = listed(vk.EnumeratePhysicalDevices, ctypes.c_void_p, self.instance.handle)[
            0
        ]
        query = vk.GetPhysicalDeviceQueueFamilyProperties
        families = listed(query, s.QueueFamilyProperties, self.physical)
        family = next(i for i, x in enumerate(families) if x.queueFlags & c.QUEUE_GRAPHICS_BIT)

        wanted = graphics.VulkanDevice.wanted(self.instance.handle, self.physical)
        features = choose(wanted.features)
        self.addressed = "bufferDeviceAddress" in features
        head, holders = feature_chain(wanted.extensions)
        for name in features:
            setattr(next(each for each in holders if hasattr(each, name)), name, True)
        queues = s.DeviceQueueCreateInfo(
            queueFamilyIndex=family, queueCount=1, pQueuePriorities=array([1.0], "f32")
        )
        info = s.DeviceCreateInfo(
            pNext=head,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queues,
            enabledExtensionCount=len(wanted.extensions),
            ppEnabledExtensionNames=strings(wanted.extensions),
        )
        self.device = create(vk.CreateDevice, self.physical, info)
        self.vk = functions.Functions(lambda name: vk.GetDeviceProcAddr(self.device, name))
        for name, parameters in SIGNATURES.items():
            kind = ctypes.CFUNCTYPE(None, *(TYPES[x] for x in parameters.split()))
            setattr(self.vk, name, kind(vk._look_up(f"vk{name}".encode())))
        self.queue = ctypes.c_void_p()
        self.vk.GetDeviceQueue(self.device, family, 0, ctypes.byref(self.queue))
        self._pool = self._create("CommandPool", s.CommandPoolCreateInfo(queueFamilyIndex=family))
        self.handles = {
            "instance": self.instance.handle,
            "physical_device": self.physical,
            "device": self.device,
            "queue": self.queue,
            "queue_family": family,
            "features": features,
            "extensions": [*self._extensions, *wanted.extensions],
        }

    def _open_instance(self):
        layers = ["VK_LAYER_KHRONOS_validation"] * VALIDATES
        self._extensions = ["VK_EXT_debug_utils", "VK_EXT_validation_features"] * VALIDATES
        checks = ValidationFeatures(count=1, enabled=array([SYNCHRONIZATION_VALIDATION], "u32"))
        info = s.InstanceCreateInfo(
            pNext=checks if VALIDATES else None,
            pApplicationInfo=s.ApplicationInfo(apiVersion=c.API_VERSION_1_2),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=strings(layers),
            enabledExtensionCount=len(self._extensions),
            ppEnabledExtensionNames=strings(self._extensions),
        )
        handle = ctypes.c_void_p()
        instance_functions(None).CreateInstance(ctypes.byref(info), None, ctypes.byref(handle))
        self.instance = Instance(handle.value, self._extensions)
        self._messenger = self.instance.listen() if VALIDATES else None

    def _create(self, kind, info):
        handle = create(getattr(self.vk, f"Create{kind}"), self.device, info)
        self._made.append((getattr(self.vk, f"Destroy{kind}"), handle))
        return handle

    def _back(self, kind, handle, properties, addressed=False):
        needs, offered = s.MemoryRequirements(), s.PhysicalDeviceMemoryProperties()
        getattr(self.vk, f"Get{kind}MemoryRequirements")(self.device, handle, ctypes.byref(needs))
        self.instance.vk.GetPhysicalDeviceMemoryProperties(self.physical, ctypes.byref(offered))
        index = next(
            index
            for index, each in enumerate(offered.memoryTypes)
            if needs.memoryTypeBits >> index & 1 and each.propertyFlags & properties == properties
        )
        flags = s.MemoryAllocateFlagsInfo(flags=c.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT * addressed)
        info = s.MemoryAllocateInfo(pNext=flags, allocationSize=needs.size, memoryTypeIndex=index)
        memory = create(self.vk.AllocateMemory, self.device, info)
        self._made.insert(0, (self.vk.FreeMemory, memory))
        getattr(self.vk, f"Bind{kind}Memory")(self.device, handle, memory, 0)
        return memory

    def buffer(self, size):
        usage = BUFFER_USAGE | c.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT * self.addressed
        handle = self._create("Buffer", s.BufferCreateInfo(size=size, usage=usage))
        mappable = c.MEMORY_PROPERTY_HOST_VISIBLE_BIT | c.MEMORY_PROPERTY_HOST_COHERENT_BIT
        memory, pointer = self._back("Buffer", handle, mappable, self.addressed), ctypes.c_void_p()
        self.vk.MapMemory(self.device, memory, 0, size, 0, ctypes.byref(pointer))
        data = np.frombuffer((ctypes.c_uint8 * size).from_address(pointer.value), np.uint8)
        return SimpleNamespace(handle=handle, size=size, usage=usage, data=data)

    def image(self, width, height, format):
        sizes = {"width": width, "height": height, "depth": 1, "levels": 1, "layers": 1}
        info = ImageInfo(type=1, format=format, samples=1, usage=IMAGE_USAGE, **sizes)
        handle = self._create("Image", info)
        self._back("Image", handle, c.MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
        return SimpleNamespace(handle=handle, width=width, height=height, format=format)

    def begin(self):
        info = s.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        commands = ctypes.c_void_p()
        self.vk.AllocateCommandBuffers(self.device, ctypes.byref(info), ctypes.byref(commands))
        self.vk.BeginCommandBuffer(commands, ctypes.byref(s.CommandBufferBeginInfo()))
        return commands.value

    def transition(self, commands, image, layout, stage, access, before=0):
        """After earlier transfers."""
        barrier = s.ImageMemoryBarrier(image=image.handle, aspectMask=1, newLayout=layout)
        barrier.oldLayout, barrier.levelCount, barrier.layerCount = before, 1, 1
        barrier.srcAccessMask, barrier.dstAccessMask = c.ACCESS_TRANSFER_WRITE_BIT, access
        arguments = (0, 0, None, 0, None, 1, ctypes.byref(barrier))
        self.vk.CmdPipelineBarrier(commands, TRANSFER, stage, *arguments)

    def render(self, commands, image, rectangles):
        """A render pass that fills each (x, y, width, height, colour), with no barrier after it."""
        view = ViewInfo(
            image=image.handle, type=1, format=image.format, aspect=1, levels=1, layers=1
        )
        layouts = {"initial": COLOR_ATTACHMENT, "final": COLOR_ATTACHMENT}
        info = RenderPassInfo(
            count=1,
            attachments=Attachment(format=image.format, samples=1, load=2, **layouts),
            subpasses=1,
            subpass=Subpass(count=1, colours=array([0, COLOR_ATTACHMENT], "u32")),
        )
        area = {"renderPass": self._create("RenderPass", info)}
        area |= {"width": image.width, "height": image.height}
        views = array([self._create("ImageView", view)], "u64")
        target = self._create(
            "Framebuffer", FramebufferInfo(count=1, views=views, layers=1, **area)
        )

        self.transition(commands, image, COLOR_ATTACHMENT, COLOR_OUTPUT_STAGE, COLOR_WRITE)
        begin = RenderPassBegin(framebuffer=target, **area)
        self.vk.CmdBeginRenderPass(commands, ctypes.byref(begin), 0)
        for *place, levels in rectangles:
            fill = ClearAttachment(aspect=1)
            fill.red, fill.green, fill.blue, fill.alpha = np.divide(levels, 255)
            rectangle = array([*map(int, place), 0, 1], "u32")
            self.vk.CmdClearAttachments(commands, 1, ctypes.byref(fill), 1, rectangle)
        self.vk.CmdEndRenderPass(commands)

    def mirror(self, commands, source, target):
        """Draw `source` upside down. No barrier of ours comes before it is read."""
        self.transition(commands, target, TRANSFER_DST, TRANSFER, c.ACCESS_TRANSFER_WRITE_BIT)
        width, height, layer = source.width, source.height, (1, 0, 0, 1)
        region = [*layer, 0, 0, 0, width, height, 1, *layer, 0, height, 0, width, 0, 1]
        images = (source.handle, TRANSFER_SRC, target.handle, TRANSFER_DST)
        self.vk.CmdBlitImage(commands, *images, 1, array(region, "i32"), 0)
        read = c.ACCESS_TRANSFER_READ_BIT
        self.transition(commands, target, TRANSFER_SRC, TRANSFER, read, before=TRANSFER_DST)

    def photograph(self, commands, image):
        """The pixels, which are there once the commands have ended."""
        buffer = self.buffer(image.width * image.height * 4)
        region = s.BufferImageCopy(aspectMask=1, layerCount=1, depth=1)
        region.width, region.height = image.width, image.height
        copy = (image.handle, TRANSFER_SRC, buffer.handle, 1, ctypes.byref(region))
        self.vk.CmdCopyImageToBuffer(commands, *copy)
        memory = s.MemoryBarrier(srcAccessMask=c.ACCESS_TRANSFER_WRITE_BIT)
        memory.dstAccessMask = c.ACCESS_HOST_READ_BIT
        arguments = (0, 1, ctypes.byref(memory), 0, None, 0, None)
        self.vk.CmdPipelineBarrier(commands, TRANSFER, HOST, *arguments)
        return buffer.data.reshape(image.height, image.width, 4)

    def submit(self, commands):
        self.vk.EndCommandBuffer(commands)
        info = s.SubmitInfo(commandBufferCount=1, pCommandBuffers=ctypes.c_void_p(commands))
        self.vk.QueueSubmit(self.queue, 1, ctypes.byref(info), 0)

    def wait(self):
        self.vk.DeviceWaitIdle(self.device)

    def close(self):
        """The validation layer reports whatever is still on the device."""
        self.wait()
        for destroy, handle in reversed(self._made):
            destroy(self.device, handle, None)
        self.vk.DestroyDevice(self.device, None)
        if self._messenger:
            destroy = self.instance.vk.DestroyDebugUtilsMessengerEXT
            destroy(self.instance.handle, self._messenger, None)
        self.vk.DestroyInstance(self.instance.handle, None)

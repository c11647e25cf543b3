// A renderer's frames, each upscaled inside its own command list:
// frame_d3d12 WEIGHTS PICTURE.ppm OUTPUT.ppm
//
// Copies stand for drawing and presenting, so that it needs no window.

#define NOMINMAX
#include <d3d12.h>
#include <wrl/client.h>

#include <cstring>
#include <iostream>

#include "anygpu.hpp"
#include "picture.hpp"
#include "upscaler.h"

using Microsoft::WRL::ComPtr;

constexpr uint32_t IN_FLIGHT = 2, FRAMES = 4;

static void require(HRESULT result) {
    if (FAILED(result)) throw std::runtime_error("Direct3D's error " + std::to_string(result));
}

// A texture that stays in one state, and a mapped buffer with its texels.
struct Target {
    ComPtr<ID3D12Resource> texture, buffer;
    D3D12_TEXTURE_COPY_LOCATION in_texture{}, in_buffer{};
    uint8_t *mapped;
    size_t pitch;

    Target(ID3D12Device *device, uint32_t width, uint32_t height, D3D12_RESOURCE_STATES state) {
        D3D12_HEAP_PROPERTIES heap{D3D12_HEAP_TYPE_DEFAULT};
        D3D12_RESOURCE_DESC picture{D3D12_RESOURCE_DIMENSION_TEXTURE2D, 0,     width, height, 1, 1,
                                    DXGI_FORMAT_R8G8B8A8_UNORM,         {1, 0}};
        require(device->CreateCommittedResource(&heap, D3D12_HEAP_FLAG_NONE, &picture, state,
                                                nullptr, IID_PPV_ARGS(&texture)));
        D3D12_RESOURCE_DESC bytes{
            D3D12_RESOURCE_DIMENSION_BUFFER, 0, 0, 1, 1, 1, DXGI_FORMAT_UNKNOWN, {1, 0},
            D3D12_TEXTURE_LAYOUT_ROW_MAJOR};
        device->GetCopyableFootprints(&picture, 0, 1, 0, &in_buffer.PlacedFootprint, nullptr,
                                      nullptr, &bytes.Width);
        bool is_drawn = state == D3D12_RESOURCE_STATE_COPY_DEST;
        heap.Type = is_drawn ? D3D12_HEAP_TYPE_UPLOAD : D3D12_HEAP_TYPE_READBACK;
        state = is_drawn ? D3D12_RESOURCE_STATE_GENERIC_READ : D3D12_RESOURCE_STATE_COPY_DEST;
        require(device->CreateCommittedResource(&heap, D3D12_HEAP_FLAG_NONE, &bytes, state, nullptr,
                                                IID_PPV_ARGS(&buffer)));
        require(buffer->Map(0, nullptr, reinterpret_cast<void **>(&mapped)));
        in_texture.pResource = texture.Get(), in_buffer.pResource = buffer.Get();
        in_buffer.Type = D3D12_TEXTURE_COPY_TYPE_PLACED_FOOTPRINT;
        pitch = in_buffer.PlacedFootprint.Footprint.RowPitch;
    }
};

int main(int count, char **arguments) try {
    if (count != 4) throw std::runtime_error("usage: frame_d3d12 WEIGHTS PICTURE.ppm OUTPUT.ppm");
    Picture picture = read_picture(arguments[2]);
    ComPtr<ID3D12Device> device;
    ComPtr<ID3D12CommandQueue> queue;
    ComPtr<ID3D12Fence> fence;
    ComPtr<ID3D12CommandAllocator> allocators[IN_FLIGHT];
    ComPtr<ID3D12GraphicsCommandList> commands;
    D3D12_COMMAND_QUEUE_DESC direct{D3D12_COMMAND_LIST_TYPE_DIRECT};
    require(D3D12CreateDevice(nullptr, D3D_FEATURE_LEVEL_11_0, IID_PPV_ARGS(&device)));
    require(device->CreateCommandQueue(&direct, IID_PPV_ARGS(&queue)));
    require(device->CreateFence(0, D3D12_FENCE_FLAG_NONE, IID_PPV_ARGS(&fence)));
    for (auto &each : allocators)
        require(device->CreateCommandAllocator(direct.Type, IID_PPV_ARGS(&each)));
    require(device->CreateCommandList(0, direct.Type, allocators[0].Get(), nullptr,
                                      IID_PPV_ARGS(&commands)));
    require(commands->Close());
    Target scene(device.Get(), picture.width, picture.height, D3D12_RESOURCE_STATE_COPY_DEST);
    Target screen(device.Get(), 2 * picture.width, 2 * picture.height,
                  D3D12_RESOURCE_STATE_COPY_SOURCE);
    for (size_t y = 0, row = 4 * size_t{picture.width}; y < picture.height; y++)
        std::memcpy(scene.mapped + y * scene.pitch, &picture.rgba[y * row], row);

    // Once: anygpu adopts the device, and makes all that frames of this size need.
    anygpu_direct3d direct3d{device.Get(), queue.Get()};
    anygpu_options options{};
    options.weights = arguments[1], options.direct3d = &direct3d, options.frames = IN_FLIGHT;
    anygpu::Session upscaler(upscaler_model, options);
    std::vector<anygpu_resource> inputs(1), outputs(1);
    inputs[0] = {upscaler_input_image,
                 nullptr,
                 scene.texture.Get(),
                 0,
                 0,
                 D3D12_RESOURCE_STATE_COPY_DEST,
                 3,
                 {picture.height, picture.width, 4}};
    outputs[0] = {upscaler_output_upscaled,        nullptr, screen.texture.Get(), 0, 0,
                  D3D12_RESOURCE_STATE_COPY_SOURCE};
    upscaler.prepare(inputs, outputs);

    for (uint32_t number = 0; number < FRAMES; number++) {
        uint32_t frame = number % IN_FLIGHT;
        if (number >= IN_FLIGHT)
            require(fence->SetEventOnCompletion(number + 1 - IN_FLIGHT, nullptr));
        upscaler.check_frame(frame);
        require(allocators[frame]->Reset());
        require(commands->Reset(allocators[frame].Get(), nullptr));
        commands->CopyTextureRegion(&scene.in_texture, 0, 0, 0, &scene.in_buffer, nullptr);
        upscaler.record(commands.Get(), frame, inputs, outputs);
        commands->CopyTextureRegion(&screen.in_buffer, 0, 0, 0, &screen.in_texture, nullptr);
        require(commands->Close());
        ID3D12CommandList *lists[] = {commands.Get()};
        queue->ExecuteCommandLists(1, lists);
        require(queue->Signal(fence.Get(), number + 1));
    }
    require(fence->SetEventOnCompletion(FRAMES, nullptr));
    write_picture(arguments[3], screen.mapped, 2 * picture.width, 2 * picture.height, screen.pitch);
    std::cout << "Upscaled on " << upscaler.device_name() << '\n';
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}

// The Direct3D 12 backend. The parameters are a root constant buffer and the slots root
// descriptors, so it needs no descriptor heap. Between copies, buffers are in the state for
// unordered access.

#ifdef _WIN32
#define COBJMACROS
#define WIN32_LEAN_AND_MEAN
#include <d3d12.h>
#include <dxgi.h>
#endif

#include "anygpu_runtime.h"

#ifdef _WIN32

#define CALL(object, method, ...) \
    status_of(d, (object)->lpVtbl->method(object, __VA_ARGS__), #method)
#define OUT_AS(interface, made) &interface##_id, (void **)(made)
#define OBJECT(Type, handle) ((Type *)(uintptr_t)(handle))
#define HAS(feature, data) \
    SUCCEEDED( \
        ID3D12Device_CheckFeatureSupport(device, D3D12_FEATURE_##feature, &(data), sizeof(data)))

// So that a program need link no library for them.
static const IID
    factory_id = {0x770aae78, 0xf26f, 0x4dba, {0xa8, 0x29, 0x25, 0x3c, 0x83, 0xd1, 0xb3, 0x87}},
    driver_id = {0x54ec77fa, 0x1377, 0x44e6, {0x8c, 0x32, 0x88, 0xfd, 0x5f, 0x44, 0xc8, 0x4c}},
    device_id = {0x189819f1, 0x1db6, 0x4b57, {0xbe, 0x54, 0x18, 0x21, 0x33, 0x9b, 0x85, 0xf7}},
    queue_id = {0x0ec870a6, 0x5d7e, 0x4c22, {0x8c, 0xfc, 0x5b, 0xaa, 0xe0, 0x76, 0x16, 0xed}},
    fence_id = {0x0a753dcf, 0xc4d8, 0x4b91, {0xad, 0xf6, 0xbe, 0x5a, 0x60, 0xd9, 0x5a, 0x76}},
    signature_id = {0xc54a6b66, 0x72df, 0x4ee8, {0x8b, 0xe5, 0xa9, 0x46, 0xa1, 0x42, 0x92, 0x14}},
    resource_id = {0x696442be, 0xa72e, 0x4059, {0xbc, 0x79, 0x5b, 0x5c, 0x98, 0x04, 0x0f, 0xad}},
    pipeline_id = {0x765a30f3, 0xf624, 0x4c6f, {0xa8, 0x28, 0xac, 0xe9, 0x48, 0x62, 0x24, 0x45}},
    allocator_id = {0x6102dee4, 0xaf59, 0x4b09, {0xb9, 0x99, 0xb4, 0x4d, 0x73, 0xf0, 0x9b, 0x24}},
    list_id = {0x5b160d0f, 0xac1b, 0x4185, {0x8b, 0xa8, 0xb3, 0xae, 0x42, 0xa5, 0xa4, 0x55}};

enum {
    PREFERRED_WAVE = 32,
    SHADER_MODEL_6_0 = 0x60,
    SHADER_MODEL_6_2 = 0x62,
    SHADER_MODEL_6_6 = 0x66
};

typedef struct {
    IDXGIAdapter1 *adapters[AGPU_MOST_ADAPTERS];
    ID3D12Device *device;
    ID3D12CommandQueue *queue;
    D3D12_COMMAND_LIST_TYPE type;
    ID3D12RootSignature *signature;
    ID3D12Fence *fence;
    HANDLE event;
    uint64_t submitted;
} direct3d;

// Methods that return a structure take its address, whatever a header declares.
typedef void *(STDMETHODCALLTYPE *getter)(void *self, void *result);
#define GET(object, method, result) ((getter)(agpu_symbol)(object)->lpVtbl->method)(object, result)

static void release(void *object) {
    if (object) IUnknown_Release((IUnknown *)object);
}

static anygpu_status status_of(const direct3d *d, HRESULT result, const char *method) {
    if (SUCCEEDED(result)) return ANYGPU_OK;
    if (d->device && FAILED(ID3D12Device_GetDeviceRemovedReason(d->device)))
        return FAIL(DEVICE_LOST, "the device was lost (in %s)", method);
    if (result == E_OUTOFMEMORY) return FAIL(OUT_OF_MEMORY, "out of memory (in %s)", method);
    return FAIL(DEVICE_FAILED, "%s failed with error 0x%08lx", method, (unsigned long)result);
}

// Whether it is integrated is a guess until it is open, since opening wakes a sleeping GPU.
static anygpu_status list(agpu_device *device, agpu_adapter *adapters, size_t *count) {
    direct3d *d;
    TRY(NEW(d, 1));
    device->native = d;
    HRESULT(WINAPI * create)
    (REFIID, void **) =
        (HRESULT(WINAPI *)(REFIID, void **))agpu_find("dxgi.dll", "CreateDXGIFactory1");
    IDXGIFactory1 *factory;
    if (!create || FAILED(create(OUT_AS(factory, &factory))))
        return FAIL(NO_GPU, "this system has no DXGI");
    for (; *count < AGPU_MOST_ADAPTERS &&
           SUCCEEDED(IDXGIFactory1_EnumAdapters1(factory, (UINT)*count, &d->adapters[*count]));
         ++*count) {
        DXGI_ADAPTER_DESC1 found = {0};
        LARGE_INTEGER version = {0};
        agpu_adapter *adapter = &adapters[*count];
        IDXGIAdapter1_GetDesc1(d->adapters[*count], &found);
        IDXGIAdapter1_CheckInterfaceSupport(d->adapters[*count], &driver_id, &version);
        *adapter =
            (agpu_adapter){.handle = d->adapters[*count], .memory = found.DedicatedVideoMemory};
        adapter->kind = found.Flags & DXGI_ADAPTER_FLAG_SOFTWARE ? AGPU_SOFTWARE
                        : adapter->memory > 1u << 30             ? AGPU_DISCRETE
                                                                 : AGPU_INTEGRATED;
        adapter->identity =
            agpu_hash((uint64_t)version.QuadPart, &found.VendorId, 4 * sizeof found.VendorId);
        adapter->luid = (uint64_t)found.AdapterLuid.HighPart << 32 | found.AdapterLuid.LowPart;
        WideCharToMultiByte(CP_UTF8, 0, found.Description, -1, adapter->name,
                            sizeof adapter->name - 1, NULL, NULL);
    }
    release(factory);
    return ANYGPU_OK;
}

static anygpu_status describe(ID3D12Device *device, agpu_adapter *adapter) {
    D3D12_FEATURE_DATA_SHADER_MODEL model = {(D3D_SHADER_MODEL)SHADER_MODEL_6_6};
    while (!HAS(SHADER_MODEL, model) && (int)model.HighestShaderModel >= SHADER_MODEL_6_0)
        model.HighestShaderModel--;
    int level = (int)model.HighestShaderModel;
    if (level < SHADER_MODEL_6_0)
        return FAIL(DEVICE_FAILED, "%s lacks Direct3D 12's Shader Model 6.0", adapter->name);
    D3D12_FEATURE_DATA_D3D12_OPTIONS basics = {0};
    D3D12_FEATURE_DATA_D3D12_OPTIONS1 waves = {0};
    D3D12_FEATURE_DATA_D3D12_OPTIONS4 halves = {0};
    D3D12_FEATURE_DATA_ARCHITECTURE architecture = {0};
    if (HAS(D3D12_OPTIONS1, waves) && waves.Int64ShaderOps) adapter->features |= AGPU_INT64;
    if (HAS(D3D12_OPTIONS, basics) && basics.DoublePrecisionFloatShaderOps)
        adapter->features |= AGPU_FLOAT64;
    if (HAS(D3D12_OPTIONS4, halves) && halves.Native16BitShaderOpsSupported &&
        level >= SHADER_MODEL_6_2)
        adapter->features |= AGPU_FLOAT16;
    if (waves.WaveOps && level >= SHADER_MODEL_6_6) adapter->features |= AGPU_SUBGROUPS;
    if (HAS(ARCHITECTURE, architecture) && adapter->kind != AGPU_SOFTWARE)
        adapter->kind = architecture.UMA ? AGPU_INTEGRATED : AGPU_DISCRETE;
    adapter->subgroup = MIN(MAX(PREFERRED_WAVE, waves.WaveLaneCountMin), waves.WaveLaneCountMax);
    adapter->threads = D3D12_CS_THREAD_GROUP_MAX_THREADS_PER_GROUP;
    adapter->shared_memory = D3D12_CS_TGSM_REGISTER_COUNT * sizeof(uint32_t);
    adapter->registers = UINT32_MAX; // it does not say, and its profiles ask for the least
    adapter->binding_range = adapter->largest_buffer = ((uint64_t)1 << 31) - AGPU_ALIGNMENT;
    return ANYGPU_OK;
}

static anygpu_status connect_to(agpu_device *device) {
    direct3d *d = device->native;
    TRY(describe(d->device, &device->adapter));
    device->adapter.features &= ~device->without;
    D3D12_COMMAND_QUEUE_DESC queue = {.Type = D3D12_COMMAND_LIST_TYPE_COMPUTE};
    if (d->queue)
        GET(d->queue, GetDesc, &queue);
    else
        TRY(CALL(d->device, CreateCommandQueue, &queue, OUT_AS(queue, &d->queue)));
    d->type = queue.Type;
    TRY(CALL(d->device, CreateFence, 0, D3D12_FENCE_FLAG_NONE, OUT_AS(fence, &d->fence)));
    if (!(d->event = CreateEventW(NULL, FALSE, FALSE, NULL)))
        return FAIL(OUT_OF_MEMORY, "out of handles on the host");

    D3D12_ROOT_PARAMETER roots[1 + AGPU_MOST_BINDINGS] = {
        {.ParameterType = D3D12_ROOT_PARAMETER_TYPE_CBV}};
    for (UINT i = 0; i < AGPU_MOST_BINDINGS; i++)
        roots[1 + i] = (D3D12_ROOT_PARAMETER){.ParameterType = D3D12_ROOT_PARAMETER_TYPE_UAV,
                                              .Descriptor.ShaderRegister = i};
    D3D12_ROOT_SIGNATURE_DESC signature = {.NumParameters = COUNT(roots), .pParameters = roots};
    PFN_D3D12_SERIALIZE_ROOT_SIGNATURE serialise =
        (PFN_D3D12_SERIALIZE_ROOT_SIGNATURE)agpu_find("d3d12.dll", "D3D12SerializeRootSignature");
    ID3DBlob *blob = NULL;
    TRY(status_of(
        d, serialise ? serialise(&signature, D3D_ROOT_SIGNATURE_VERSION_1, &blob, NULL) : E_FAIL,
        "D3D12SerializeRootSignature"));
    anygpu_status status =
        CALL(d->device, CreateRootSignature, 0, ID3D10Blob_GetBufferPointer(blob),
             ID3D10Blob_GetBufferSize(blob), OUT_AS(signature, &d->signature));
    release(blob);
    return status;
}

static anygpu_status open_device(agpu_device *device) {
    direct3d *d = device->native;
    PFN_D3D12_CREATE_DEVICE create =
        (PFN_D3D12_CREATE_DEVICE)agpu_find("d3d12.dll", "D3D12CreateDevice");
    if (!create) return FAIL(NO_GPU, "this system has no Direct3D 12");
    TRY(status_of(
        d, create(device->adapter.handle, D3D_FEATURE_LEVEL_11_0, OUT_AS(device, &d->device)),
        "D3D12CreateDevice"));
    return connect_to(device);
}

static anygpu_status adopt(agpu_device *device, const anygpu_options *options) {
    if (!options->direct3d->device || !options->direct3d->queue)
        return FAIL(BAD_ARGUMENT, "options.direct3d needs a device and a queue");
    agpu_adapter adapters[AGPU_MOST_ADAPTERS];
    size_t count = 0;
    TRY(list(device, adapters, &count));
    direct3d *d = device->native;
    d->device = options->direct3d->device, d->queue = options->direct3d->queue;
    ID3D12Device_AddRef(d->device), ID3D12CommandQueue_AddRef(d->queue);
    uint64_t luid = 0;
    GET(d->device, GetAdapterLuid, &luid);
    UP_TO(i, count)
        if (adapters[i].luid == luid) device->adapter = adapters[i];
    return connect_to(device);
}

static void close_device(agpu_device *device) {
    direct3d *d = device->native;
    if (!d) return;
    release(d->signature), release(d->fence), release(d->queue), release(d->device);
    UP_TO(i, AGPU_MOST_ADAPTERS) release(d->adapters[i]);
    if (d->event) CloseHandle(d->event);
    free(d);
    device->native = NULL;
}

static void locate_buffer(agpu_device *device, agpu_buffer *buffer) {
    (void)device;
    buffer->address = ID3D12Resource_GetGPUVirtualAddress(OBJECT(ID3D12Resource, buffer->handle));
}

static anygpu_status create_buffer(agpu_device *device, agpu_buffer *buffer) {
    direct3d *d = device->native;
    if (buffer->kind == AGPU_MAPPED_DEVICE) return ANYGPU_OUT_OF_MEMORY; // it has no such heap
    bool is_upload = buffer->kind == AGPU_UPLOAD;
    D3D12_HEAP_PROPERTIES heap = {.Type =
                                      is_upload ? D3D12_HEAP_TYPE_UPLOAD : D3D12_HEAP_TYPE_DEFAULT};
    if (buffer->kind == AGPU_READBACK) // kernels cannot write to the usual heap for that
        heap = (D3D12_HEAP_PROPERTIES){.Type = D3D12_HEAP_TYPE_CUSTOM,
                                       .CPUPageProperty = D3D12_CPU_PAGE_PROPERTY_WRITE_BACK,
                                       .MemoryPoolPreference = D3D12_MEMORY_POOL_L0};
    D3D12_RESOURCE_DESC description = {
        .Dimension = D3D12_RESOURCE_DIMENSION_BUFFER,
        .Width = buffer->size,
        .Height = 1,
        .DepthOrArraySize = 1,
        .MipLevels = 1,
        .SampleDesc.Count = 1,
        .Layout = D3D12_TEXTURE_LAYOUT_ROW_MAJOR,
        .Flags = is_upload ? D3D12_RESOURCE_FLAG_NONE : D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS};
    D3D12_RESOURCE_STATES state =
        is_upload ? D3D12_RESOURCE_STATE_GENERIC_READ : D3D12_RESOURCE_STATE_COMMON;
    ID3D12Resource *resource;
    TRY(CALL(d->device, CreateCommittedResource, &heap, D3D12_HEAP_FLAG_NONE, &description, state,
             NULL, OUT_AS(resource, &resource)));
    buffer->handle = (uintptr_t)resource;
    locate_buffer(device, buffer);
    return buffer->kind == AGPU_DEVICE ? ANYGPU_OK
                                       : CALL(resource, Map, 0, NULL, (void **)&buffer->mapped);
}

static void destroy_buffer(agpu_device *device, agpu_buffer *buffer) {
    (void)device, release(OBJECT(void, buffer->handle));
}
static void destroy_pipeline(agpu_device *device, uint64_t pipeline) {
    (void)device, release(OBJECT(void, pipeline));
}

static anygpu_status create_pipeline(agpu_device *device, agpu_build *build, uint64_t *made) {
    direct3d *d = device->native;
    D3D12_COMPUTE_PIPELINE_STATE_DESC description = {
        .pRootSignature = d->signature,
        .CS = {build->code, build->code_size},
        .CachedPSO = {build->cached, build->cached_size}};
    ID3D12PipelineState *pipeline;
    ID3DBlob *blob = NULL;
    if (!build->cached ||
        CALL(d->device, CreateComputePipelineState, &description, OUT_AS(pipeline, &pipeline))) {
        description.CachedPSO = (D3D12_CACHED_PIPELINE_STATE){0}; // a driver refuses a stale one
        TRY(CALL(d->device, CreateComputePipelineState, &description, OUT_AS(pipeline, &pipeline)));
        if (build->is_kept && SUCCEEDED(ID3D12PipelineState_GetCachedBlob(pipeline, &blob)) &&
            !NEW(build->fresh, build->fresh_size = ID3D10Blob_GetBufferSize(blob)))
            memcpy(build->fresh, ID3D10Blob_GetBufferPointer(blob), build->fresh_size);
        release(blob);
    }
    *made = (uintptr_t)pipeline;
    return ANYGPU_OK;
}

static anygpu_status reserve(agpu_stream *stream, agpu_recording *recording) {
    direct3d *d = stream->device->native;
    if (stream->is_foreign || recording->commands) return ANYGPU_OK;
    if (!recording->pool)
        TRY(CALL(d->device, CreateCommandAllocator, d->type, OUT_AS(allocator, &recording->pool)));
    TRY(CALL(d->device, CreateCommandList, 0, d->type,
             OBJECT(ID3D12CommandAllocator, recording->pool), NULL,
             OUT_AS(list, &recording->commands)));
    return status_of(
        d, ID3D12GraphicsCommandList_Close((ID3D12GraphicsCommandList *)recording->commands),
        "Close");
}

static void destroy_recording(agpu_device *device, agpu_recording *recording) {
    (void)device, release(recording->commands), release(OBJECT(void, recording->pool));
}

// Into the state for a copy or, if it has ended, back.
static void transition(ID3D12GraphicsCommandList *commands, uint64_t handle, uint32_t usual,
                       bool is_source, bool has_ended) {
    uint32_t copying =
        is_source ? D3D12_RESOURCE_STATE_COPY_SOURCE : D3D12_RESOURCE_STATE_COPY_DEST;
    D3D12_RESOURCE_BARRIER barrier = {.Transition = {OBJECT(ID3D12Resource, handle), 0,
                                                     has_ended ? copying : usual,
                                                     has_ended ? usual : copying}};
    if (!(usual & copying)) ID3D12GraphicsCommandList_ResourceBarrier(commands, 1, &barrier);
}

static void transitions(ID3D12GraphicsCommandList *commands, const agpu_command *command,
                        bool has_ended) {
    bool is_texture = command->action != AGPU_COPY, reads = command->action == AGPU_READ_TEXTURE;
    if (is_texture) transition(commands, command->object, command->parameters, reads, has_ended);
    UP_TO(i, is_texture ? 1 : 2) {
        const agpu_buffer *buffer = command->spans[i].buffer;
        uint32_t usual = buffer->kind == AGPU_UPLOAD ? D3D12_RESOURCE_STATE_GENERIC_READ
                                                     : D3D12_RESOURCE_STATE_UNORDERED_ACCESS;
        transition(commands, buffer->handle, usual, !i && !reads, has_ended);
    }
}

static void copy(ID3D12GraphicsCommandList *commands, const agpu_command *command) {
    const agpu_span *spans = command->spans;
    const uint32_t *sides = command->grid;
    D3D12_TEXTURE_COPY_LOCATION texture = {.pResource = OBJECT(ID3D12Resource, command->object)};
    D3D12_TEXTURE_COPY_LOCATION buffer = {
        .pResource = OBJECT(ID3D12Resource, spans[0].buffer->handle),
        .Type = D3D12_TEXTURE_COPY_TYPE_PLACED_FOOTPRINT,
        .PlacedFootprint = {
            spans[0].offset,
            {command->dxgi_format, sides[0], sides[1], 1, sides[2] * command->texel_size}}};
    D3D12_BOX box = {0, 0, 0, sides[0], sides[1], 1};
    bool reads = command->action == AGPU_READ_TEXTURE;
    transitions(commands, command, false);
    if (command->action != AGPU_COPY)
        ID3D12GraphicsCommandList_CopyTextureRegion(commands, reads ? &buffer : &texture, 0, 0, 0,
                                                    reads ? &texture : &buffer, &box);
    else
        ID3D12GraphicsCommandList_CopyBufferRegion(
            commands, OBJECT(ID3D12Resource, spans[1].buffer->handle), spans[1].offset,
            buffer.pResource, spans[0].offset, spans[0].size);
    transitions(commands, command, true);
}

static anygpu_status encode(agpu_stream *stream, agpu_recording *recording, void *foreign) {
    direct3d *d = stream->device->native;
    ID3D12GraphicsCommandList *commands = foreign ? foreign : recording->commands;
    if (!foreign) {
        TRY(status_of(d,
                      ID3D12CommandAllocator_Reset(OBJECT(ID3D12CommandAllocator, recording->pool)),
                      "Reset"));
        TRY(CALL(commands, Reset, OBJECT(ID3D12CommandAllocator, recording->pool), NULL));
    }
    const D3D12_RESOURCE_BARRIER barrier = {.Type = D3D12_RESOURCE_BARRIER_TYPE_UAV};
    ID3D12GraphicsCommandList_SetComputeRootSignature(commands, d->signature);
    UP_TO(i, stream->count) {
        const agpu_command *command = &stream->commands[i];
        if (!i || command->barrier)
            ID3D12GraphicsCommandList_ResourceBarrier(commands, 1, &barrier);
        if (command->action != AGPU_DISPATCH) {
            copy(commands, command);
            continue;
        }
        ID3D12GraphicsCommandList_SetPipelineState(commands,
                                                   OBJECT(ID3D12PipelineState, command->object));
        ID3D12GraphicsCommandList_SetComputeRootConstantBufferView(
            commands, 0, stream->parameters->address + command->parameters);
        for (UINT slot = 0; slot < AGPU_MOST_BINDINGS; slot++) { // none may be left unset
            agpu_span span =
                slot < command->bindings ? command->spans[slot] : (agpu_span){stream->status, 0, 0};
            ID3D12GraphicsCommandList_SetComputeRootUnorderedAccessView(
                commands, 1 + slot, span.buffer->address + span.offset);
        }
        ID3D12GraphicsCommandList_Dispatch(commands, command->grid[0], command->grid[1],
                                           command->grid[2]);
    }
    ID3D12GraphicsCommandList_ResourceBarrier(commands, 1, &barrier);
    return foreign ? ANYGPU_OK : status_of(d, ID3D12GraphicsCommandList_Close(commands), "Close");
}

static anygpu_status submit(agpu_device *device, agpu_recording *recording) {
    direct3d *d = device->native;
    ID3D12CommandList *commands = recording->commands;
    ID3D12CommandQueue_ExecuteCommandLists(d->queue, 1, &commands);
    return CALL(d->queue, Signal, d->fence, ++d->submitted);
}

static anygpu_status wait_for(agpu_device *device, double seconds, bool *has_ended) {
    direct3d *d = device->native;
    if (seconds >= 1e-3) {
        TRY(CALL(d->fence, SetEventOnCompletion, d->submitted, d->event));
        WaitForSingleObject(d->event, (DWORD)(seconds * 1e3));
    }
    uint64_t reached = ID3D12Fence_GetCompletedValue(d->fence);
    *has_ended = reached == d->submitted;
    return reached > d->submitted
               ? FAIL(DEVICE_LOST, "the device was lost: the system has removed it")
               : ANYGPU_OK;
}

const agpu_backend agpu_d3d12_backend = {.api = AGPU_D3D12,
                                         .row_alignment = D3D12_TEXTURE_DATA_PITCH_ALIGNMENT,
                                         .name = "d3d12",
                                         .title = "Direct3D 12",
                                         .list = list,
                                         .open = open_device,
                                         .adopt = adopt,
                                         .close = close_device,
                                         .create_buffer = create_buffer,
                                         .locate_buffer = locate_buffer,
                                         .destroy_buffer = destroy_buffer,
                                         .create_pipeline = create_pipeline,
                                         .destroy_pipeline = destroy_pipeline,
                                         .reserve = reserve,
                                         .encode = encode,
                                         .destroy_recording = destroy_recording,
                                         .submit = submit,
                                         .wait = wait_for};

#endif

/* A d3d12.dll for Wine that forwards to a newer libvkd3d than Wine's own.

   The interfaces of vkd3d have Windows' calling convention even on Linux, so only the functions
   that the library exports need a wrapper. */

#define COBJMACROS
#define VKD3D_NO_WIN32_TYPES
#define VK_NO_PROTOTYPES
#include <windows.h>
#include <dxgi.h>
#include <d3d12.h>
#include <vkd3d.h>

struct task
{
    PFN_vkd3d_thread function;
    void *argument;
};

static DWORD WINAPI perform(void *allocated)
{
    struct task task = *(struct task *)allocated;
    HeapFree(GetProcessHeap(), 0, allocated);
    task.function(task.argument);
    return 0;
}

/* vkd3d's workers set events, which only a thread that Wine knows of can do. */
static void *create_thread(PFN_vkd3d_thread function, void *argument)
{
    struct task *task = HeapAlloc(GetProcessHeap(), 0, sizeof(*task));
    if (!task) return NULL;
    *task = (struct task){function, argument};
    return CreateThread(NULL, 0, perform, task, 0, NULL);
}

static HRESULT join_thread(void *thread)
{
    WaitForSingleObject(thread, INFINITE);
    return CloseHandle(thread) ? S_OK : E_FAIL;
}

static HRESULT signal_event(HANDLE event) { return SetEvent(event) ? S_OK : E_FAIL; }

static HRESULT WINAPI succeed(void) { return S_OK; }

HRESULT WINAPI D3D12CreateDevice(
    IUnknown *adapter, D3D_FEATURE_LEVEL level, REFIID interface_id, void **device)
{
    DXGI_ADAPTER_DESC description = {0};
    if (adapter) IDXGIAdapter_GetDesc((IDXGIAdapter *)adapter, &description);
    struct vkd3d_instance_create_info instance = {
        .type = VKD3D_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
        .pfn_signal_event = signal_event,
        .pfn_create_thread = create_thread,
        .pfn_join_thread = join_thread,
        .wchar_size = sizeof(WCHAR),
    };
    struct vkd3d_device_create_info info = {
        .type = VKD3D_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .minimum_feature_level = level,
        .instance_create_info = &instance,
        .parent = adapter,
        .adapter_luid = description.AdapterLuid,
    };
    return vkd3d_create_device(&info, interface_id, device);
}

HRESULT WINAPI D3D12GetDebugInterface(REFIID interface_id, void **debug) { return E_NOTIMPL; }

/* SlangPy prints a warning unless it can choose a version of Microsoft's runtime. It calls only
   `SetSDKVersion` and `Release` of the ID3D12SDKConfiguration, and both may return zero. */
HRESULT WINAPI D3D12GetInterface(REFCLSID class_id, REFIID interface_id, void **configuration)
{
    static void *methods[] = {NULL, NULL, succeed, succeed}, *instance = methods;
    *configuration = &instance;
    return S_OK;
}

HRESULT WINAPI D3D12SerializeRootSignature(
    const D3D12_ROOT_SIGNATURE_DESC *signature, D3D_ROOT_SIGNATURE_VERSION version,
    ID3DBlob **blob, ID3DBlob **errors)
{
    return vkd3d_serialize_root_signature(signature, version, blob, errors);
}

HRESULT WINAPI D3D12SerializeVersionedRootSignature(
    const D3D12_VERSIONED_ROOT_SIGNATURE_DESC *signature, ID3DBlob **blob, ID3DBlob **errors)
{
    return vkd3d_serialize_versioned_root_signature(signature, blob, errors);
}

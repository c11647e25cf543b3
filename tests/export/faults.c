// A Vulkan loader that passes all on to REAL_LOADER, but fails the FAILING_CALL-th call of one
// function with FAILING_RESULT.

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef void *(*finder)(void *, const char *);
typedef int32_t (*function)(void *, void *, void *, void *, void *, void *);

static finder find_in_device;
static function real;
static atomic_long calls;

static int32_t failing(void *a, void *b, void *c, void *d, void *e, void *f) {
    if (++calls != atol(getenv("FAILING_CALL"))) return real(a, b, c, d, e, f);
    return atoi(getenv("FAILING_RESULT"));
}

static void *in_device(void *device, const char *name) {
    void *found = find_in_device(device, name);
    return strcmp(name, getenv("FAILING")) ? found : (real = found, failing);
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    finder find = dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
    void *found = find(instance, name);
    return strcmp(name, "vkGetDeviceProcAddr") ? found : (find_in_device = found, in_device);
}

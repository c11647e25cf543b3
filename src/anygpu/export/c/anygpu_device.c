// Chooses a device by a name or a policy, and keeps its buffers for reuse.

#include <ctype.h>

#include "anygpu_runtime.h"

enum { SMALLEST_BUFFER = 64 << 10 };

static const agpu_backend *const backends[] = {
    &agpu_vulkan_backend,
#ifdef _WIN32
    &agpu_d3d12_backend,
#endif
};
static const struct {
    const char *name;
    uint32_t places[AGPU_KINDS]; // of each kind in its order, from 1
} policies[] = {AGPU_POLICIES};
static const char *const features[] = {AGPU_FEATURE_NAMES};

typedef struct {
    const agpu_backend *backend; // or NULL for all
    const uint32_t *places;
    size_t index; // or SIZE_MAX for any
} wish;

static anygpu_status parse(const char *given, wish *wished) {
    const char *preferred = getenv("ANYGPU_DEVICE");
    if (!given || !*given || !strcmp(given, "auto"))
        given = preferred && *preferred ? preferred : "auto";
    char name[32] = "", *end = name;
    for (size_t i = 0; given[i] && i + 1 < sizeof name; i++)
        name[i] = (char)tolower((unsigned char)given[i]);
    *wished = (wish){.places = policies[0].places, .index = SIZE_MAX};
    UP_TO(i, COUNT(policies))
        if (!strcmp(name, policies[i].name)) return wished->places = policies[i].places, ANYGPU_OK;
    char *colon = strchr(name, ':');
    if (colon && isdigit((unsigned char)colon[1]))
        *colon = 0, wished->index = strtoul(colon + 1, &end, 10);
    UP_TO(i, COUNT(backends))
        if (!strcmp(name, backends[i]->name) && !(colon && *end))
            return wished->backend = backends[i], ANYGPU_OK;
    if (!strcmp(name, "d3d12")) return FAIL(NO_GPU, "Direct3D 12 is only on Windows");
    if (!strcmp(name, "cpu")) return FAIL(NO_GPU, "an exported model runs only on a GPU");
    return FAIL(BAD_ARGUMENT,
                "unknown device '%.100s'; expected auto, high-performance, min-power, or vulkan or "
                "d3d12 with an optional :N",
                given);
}

static anygpu_status mask(const char *names, uint32_t *without) {
    for (size_t length; names && *names; names += MAX(length, 1)) {
        size_t known = 0;
        length = strcspn(names, ", ");
        while (known < COUNT(features) &&
               (strlen(features[known]) != length || memcmp(names, features[known], length) != 0))
            known++;
        if (known < COUNT(features))
            *without |= 1u << known;
        else if (length)
            return FAIL(BAD_ARGUMENT, "unknown feature '%.*s'", (int)MIN(length, 100), names);
    }
    return ANYGPU_OK;
}

static bool goes_before(const agpu_adapter *a, const agpu_adapter *b, const uint32_t *places) {
    uint32_t first = places[a->kind] - 1, second = places[b->kind] - 1; // 0 becomes the last
    if (first != second) return first < second;
    if (a->is_second_choice != b->is_second_choice) return b->is_second_choice;
    return a->memory != b->memory ? a->memory > b->memory : a < b;
}

// Takes the adapter that `rank` others go before, or else counts this API's off.
static anygpu_status choose(agpu_device *device, wish wished, size_t *rank, agpu_adapter *listed) {
    size_t count = 0, eligible = 0;
    TRY(device->backend->list(device, listed, &count));
    UP_TO(i, count) {
        bool is_named = wished.index != SIZE_MAX;
        if (is_named ? i != wished.index : !wished.backend && !wished.places[listed[i].kind])
            continue;
        size_t better = 0;
        UP_TO(j, count) better += !is_named && goes_before(&listed[j], &listed[i], wished.places);
        if (better == *rank) return device->adapter = listed[i], ANYGPU_OK;
        eligible++;
    }
    *rank -= eligible;
    const char *title = device->backend->title;
    if (count && !eligible && !wished.backend)
        return FAIL(NO_GPU, "%s offers only a software driver, which the device '%s' would use",
                    title, device->backend->name);
    return FAIL(NO_GPU, "%s offers no %sdevice that is recent enough", title, count ? "such " : "");
}

static anygpu_status open_wished(agpu_device *device, const char *name, size_t rank) {
    wish wished;
    agpu_adapter *listed;
    TRY(parse(name, &wished));
    TRY(NEW(listed, AGPU_MOST_ADAPTERS));
    char reasons[AGPU_MESSAGE] = "there is no GPU";
    UP_TO(i, COUNT(backends)) {
        if (wished.backend && wished.backend != backends[i]) continue;
        device->backend = backends[i];
        if (!choose(device, wished, &rank, listed)) return free(listed), backends[i]->open(device);
        backends[i]->close(device);
        device->backend = NULL;
        agpu_explain("%s; %s", reasons, anygpu_last_error());
        (void)snprintf(reasons, sizeof reasons, "%s", anygpu_last_error());
    }
    free(listed);
    return ANYGPU_NO_GPU;
}

// Gives ANYGPU_NO_GPU once `rank` is beyond the last candidate. Close the device whatever it gives.
anygpu_status agpu_open_device(const anygpu_options *options, size_t rank, agpu_device **opened) {
    TRY(NEW(*opened, 1));
    agpu_device *device = *opened;
    *device = (agpu_device){.sessions = 1, .budget = AGPU_FIRST_BUDGET};
    TRY(agpu_new_lock(&device->lock));
    TRY(mask(options->without, &device->without));
    TRY(mask(getenv("ANYGPU_WITHOUT"), &device->without));
    if (options->vulkan || options->direct3d) {
        if (!options->vulkan && COUNT(backends) < 2)
            return FAIL(NO_GPU, "Direct3D 12 is only on Windows");
        device->is_adopted = true;
        device->backend = backends[options->vulkan ? 0 : COUNT(backends) - 1];
        TRY(device->backend->adopt(device, options));
    } else {
        TRY(open_wished(device, options->device, rank));
    }
    return agpu_open_stream(&device->stream, device, false);
}

void agpu_close_device(agpu_device *device) {
    if (!device) return;
    agpu_free_unused(device, &device->pool, UINT64_MAX);
    agpu_close_stream(&device->stream);
    if (device->backend) device->backend->close(device);
    free(device->lock);
    free(device);
}

bool agpu_shares_memory(const agpu_adapter *adapter) {
    return adapter->kind == AGPU_INTEGRATED || adapter->kind == AGPU_SOFTWARE;
}

bool agpu_covers(const agpu_device *device, const agpu_profile *profile) {
    const agpu_adapter *has = &device->adapter;
    EACH(i, profile->matrices) {
        bool is_offered = false;
        UP_TO(j, has->matrix_count)
            is_offered |=
                !memcmp(&has->matrices[j], &profile->matrices.items[i], sizeof(agpu_matrix));
        if (!is_offered) return false;
    }
    return profile->api == device->backend->api && !(profile->features & ~has->features) &&
           (!profile->subgroup || profile->subgroup == has->subgroup) &&
           profile->threads <= has->threads && profile->shared_memory <= has->shared_memory &&
           profile->registers <= has->registers && profile->cores <= has->cores;
}

// The buffer goes to the front of the list, and has no users yet.
anygpu_status agpu_allocate(agpu_device *device, agpu_buffer **list, agpu_memory kind,
                            uint64_t size, agpu_buffer **buffer) {
    if (size > device->adapter.largest_buffer)
        return FAIL(OUT_OF_MEMORY,
                    "out of memory: %llu bytes are needed at once, and the device allows %llu",
                    (agpu_large)size, (agpu_large)device->adapter.largest_buffer);
    agpu_buffer *made;
    TRY(NEW(made, 1));
    *made = (agpu_buffer){.kind = kind, .size = ROUND_UP(size + 1, AGPU_ALIGNMENT), .next = *list};
    anygpu_status status = device->backend->create_buffer(device, made);
    if (status) return device->backend->destroy_buffer(device, made), free(made), status;
    *list = *buffer = made;
    return ANYGPU_OK;
}

// Memory that nothing uses, from the run's pool. The caller becomes its user.
anygpu_status agpu_take(agpu_run *run, agpu_memory kind, uint64_t size, agpu_span *span) {
    agpu_device *device = run->session->device;
    agpu_buffer *best = NULL;
    for (agpu_buffer *each = *run->pool; each; each = each->next)
        if (!each->users && each->kind == kind && each->size > size &&
            (!best || each->size <= best->size))
            best = each;
    if (!best && !run->may_create)
        return FAIL(NOT_PREPARED, "these sizes need more memory than anygpu_prepare has made");
    if (!best) {
        uint64_t step = SMALLEST_BUFFER; // so that sizes which creep up seldom need a new buffer
        while (step < size / 8) step *= 2;
        uint64_t roomy = MIN(size / step * step + step, device->adapter.largest_buffer);
        TRY(agpu_allocate(device, run->pool, kind, MAX(roomy, size), &best));
        device->has_grown |= run->pool == &device->pool;
    }
    best->users++;
    best->last_run = device->runs;
    *span = (agpu_span){best, 0, size};
    return ANYGPU_OK;
}

// No command may still refer to them.
void agpu_free_unused(agpu_device *device, agpu_buffer **list, uint64_t before_run) {
    for (agpu_buffer *each; (each = *list) != NULL;) {
        if (each->users || each->last_run >= before_run) {
            list = &each->next;
            continue;
        }
        agpu_forget_recordings(&device->stream);
        *list = each->next;
        device->backend->destroy_buffer(device, each);
        free(each);
    }
}

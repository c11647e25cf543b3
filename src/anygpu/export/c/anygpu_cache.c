// A file for each pipeline and verdict. Each is sealed with a checksum and renamed into place, so
// processes share the folder without locks, and damage costs only time.

#include "anygpu_runtime.h"

enum { LONGEST_PATH = 4096, LARGEST_ENTRY = 256 << 20 };

typedef struct {
    uint64_t size, sums[2];
} seal;

static bool path_of(const anygpu_session *session, uint64_t key, uint64_t draft, char *path) {
    return session->cache && snprintf(path, LONGEST_PATH, "%s/%016llx-%016llx.%llx", session->cache,
                                      (agpu_large)session->device->adapter.identity,
                                      (agpu_large)key, (agpu_large)draft) < LONGEST_PATH;
}

static seal seal_of(uint64_t key, const void *data, size_t size) {
    seal made = {size, {key, 0}};
    agpu_checksum(made.sums, data, size);
    return made;
}

void *agpu_load_cached(const anygpu_session *session, uint64_t key, size_t *size) {
    char path[LONGEST_PATH];
    FILE *file = path_of(session, key, 0, path) ? agpu_open_file(path, false) : NULL;
    if (!file) return NULL;
    seal stored = {0}, found = {.size = UINT64_MAX};
    bool is_sealed = fread(&stored, sizeof stored, 1, file) && stored.size < LARGEST_ENTRY;
    void *data = is_sealed ? calloc(stored.size + 1, 1) : NULL;
    if (data) found = seal_of(key, data, fread(data, 1, stored.size, file));
    (void)fclose(file);
    if (memcmp(&stored, &found, sizeof found) != 0) return free(data), NULL;
    *size = stored.size;
    return data;
}

void agpu_store_cached(const anygpu_session *session, uint64_t key, const void *data, size_t size) {
    char path[LONGEST_PATH], draft[LONGEST_PATH];
    if (!path_of(session, key, 0, path) || !path_of(session, key, session->random | 1, draft))
        return;
    agpu_make_folder(session->cache);
    FILE *file = agpu_open_file(draft, true);
    if (!file) return;
    seal made = seal_of(key, data, size);
    (void)fwrite(&made, sizeof made, 1, file);
    (void)fwrite(data, 1, size, file);
    (void)fclose(file);
    agpu_replace(path, draft);
}

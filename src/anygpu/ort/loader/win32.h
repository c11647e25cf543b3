// What loader.c needs of Windows. It uses no C runtime, so that it needs none to be installed.

#define UNICODE
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#define EXPORT __declspec(dllexport)
#define PATH_FORMAT "u"
#define VERSIONED L"Python3"
enum { LONGEST_PATH = 32768, SEPARATOR = '\\', LIST_SEPARATOR = ';' };
typedef wchar_t Char, Path[LONGEST_PATH];

static SRWLOCK mutex = SRWLOCK_INIT;
static void lock(void) { AcquireSRWLockExclusive(&mutex); }
static void unlock(void) { ReleaseSRWLockExclusive(&mutex); }

static int exists(const Char *path) { return GetFileAttributesW(path) != INVALID_FILE_ATTRIBUTES; }
static int is_absolute(const Char *path) { return *path && (path[1] == ':' || path[1] == '\\'); }
static void *symbol(void *library, const char *name) { return GetProcAddress(library, name); }

static void *load(const Char *path) {
    static Path full;
    DWORD search = LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
    return GetFullPathNameW(path, LONGEST_PATH, full, 0) ? LoadLibraryExW(full, 0, search) : 0;
}

static void *loaded_python(void) {
    static Char name[] = L"python3NN.dll";
    HMODULE found = 0;
    for (int minor = 11; minor < 100 && !found; minor++) {
        name[7] = '0' + minor / 10, name[8] = '0' + minor % 10;
        found = GetModuleHandleW(name);
    }
    return found;
}

static int from_utf8(const char *text, Path path) {
    return MultiByteToWideChar(CP_UTF8, 0, text, -1, path, LONGEST_PATH) > 1;
}

static int variable(const Char *name, Char *value, size_t room) {
    DWORD length = GetEnvironmentVariableW(name, value, room);
    return length && length < room;
}

static size_t read_file(const Char *path, char *text, size_t room) {
    DWORD size = 0;
    HANDLE file = CreateFileW(path, GENERIC_READ, FILE_SHARE_READ, 0, OPEN_EXISTING, 0, 0);
    if (file == INVALID_HANDLE_VALUE) return 0;
    ReadFile(file, text, room, &size, 0);
    CloseHandle(file);
    return size;
}

// Gives this library's path, and keeps it loaded for good.
static int pin_self(Path path) {
    HMODULE self;
    DWORD how = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    return *path || (GetModuleHandleExW(how, (LPCWSTR)&mutex, &self) &&
                     GetModuleFileNameW(self, path, LONGEST_PATH));
}

BOOL WINAPI DllMainCRTStartup(HINSTANCE self, DWORD reason, void *reserved) {
    (void)self, (void)reason, (void)reserved;
    return TRUE;
}

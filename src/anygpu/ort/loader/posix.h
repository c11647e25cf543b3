// What loader.c needs of Linux.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define TEXT(text) text
#define PATH_FORMAT "y"
#define VERSIONED "python3."
enum { LONGEST_PATH = 4096, SEPARATOR = '/', LIST_SEPARATOR = ':' };
typedef char Char, Path[LONGEST_PATH];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static int exists(const char *path) { return !access(path, F_OK); }
static int is_absolute(const char *path) { return *path == '/'; }
static void *symbol(void *library, const char *name) { return dlsym(library, name); }

// Python's extension modules look for its functions among the global ones.
static void *load(const char *path) { return dlopen(path, RTLD_NOW | RTLD_GLOBAL); }

static void *loaded_python(void) {
    void *program = dlopen(0, RTLD_NOW);
    return symbol(program, "Py_IsInitialized") ? program : 0;
}

static int copy(const char *text, char *target, size_t room) {
    return text && *text && strlen(text) < room && strcpy(target, text);
}

static int from_utf8(const char *text, Path path) { return copy(text, path, LONGEST_PATH); }

static int variable(const char *name, char *value, size_t room) {
    return copy(secure_getenv(name), value, room);
}

static size_t read_file(const char *path, char *text, size_t room) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t size = read(file, text, room);
    close(file);
    return size > 0 ? size : 0;
}

// Gives this library's path, and keeps it loaded for good.
static int pin_self(Path path) {
    Dl_info self;
    return *path || (dladdr((void *)pin_self, &self) && realpath(self.dli_fname, path) &&
                     dlopen(self.dli_fname, RTLD_NOW | RTLD_NODELETE));
}

static void (*ending)(void);
static pid_t owner;

// A forked child has neither the threads to stop, nor a Python that is safe to enter.
static void end(void) {
    if (getpid() == owner) ending();
}

EXPORT void anygpu_at_exit(void (*function)(void)) {
    ending = function, owner = getpid();
    atexit(end);
}

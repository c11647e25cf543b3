// The library that ONNX Runtime loads. It finds a Python, and hands over to anygpu.ort.entry.
//
// It links to no Python and to no ONNX Runtime, so one file serves every version of each.

#define _GNU_SOURCE
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#include "win32.h"
#else
#include "posix.h"
#endif

enum { OLDEST_MINOR = 11, NEWEST_MINOR = 39, ORT_FAIL = 1 };

typedef struct { const struct OrtApi *(*GetApi)(uint32_t version); } OrtApiBase;
struct OrtApi { void *(*CreateStatus)(int code, const char *message); };

// These two have had the same layout since Python 3.8. `PyConfig` has not, so it stays opaque.
typedef struct { int type; const char *function, *message; int exit_code; } PyStatus;
typedef struct { uint64_t fields[512]; } PyConfig;

// It runs in a namespace of its own, with the call's details in `given`. An error is a text.
static const char HAND_OVER[] =
    "import os, sys\n"
    "try:\n"
    "    library, is_hosted, *arguments = given\n"
    "    if is_hosted:\n"
    "        import _signal  # which takes Ctrl-C if the host has left that alone\n"
    "        if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:\n"
    "            _signal.signal(_signal.SIGINT, _signal.SIG_DFL)\n"
    "    loader = os.path.dirname(os.fsdecode(library))\n"
    "    if is_hosted and loader.endswith(os.path.join('anygpu', 'ort', 'loader')):\n"
    "        if (site := os.path.abspath(os.path.join(loader, '../../..'))) not in sys.path:\n"
    "            sys.path.insert(0, site)\n"
    "            __import__('site').addsitedir(site)\n"
    "    from anygpu.ort.entry import create_factories\n"
    "    create_factories(is_hosted, *arguments)\n"
    "except BaseException as error:\n"
    "    failure = f'anygpu cannot start in {sys.executable}: {type(error).__name__}: {error}'\n"
    "    failure = failure.encode(errors='backslashreplace')\n";

static void *python;  // its shared library, or else the program that it is a part of
static int is_hosted;  // whether it was started here, in a program that is not Python

#define CALL(result, name, parameters, ...) \
    ((result(*) parameters)symbol(python, #name))(__VA_ARGS__)

static void join(Path path, ...) {
    size_t length = 0;
    va_list parts;
    va_start(parts, path);
    for (const Char *part; (part = va_arg(parts, const Char *));)
        while (*part && length < LONGEST_PATH - 1) path[length++] = *part++;
    va_end(parts);
    path[length] = 0;
}
#define JOIN(path, ...) join(path, __VA_ARGS__, (const Char *)0)

// Cuts the last name off a path, and returns it.
static const Char *up(Path path) {
    Char *last = 0;
    for (Char *at = path; *at; at++) last = *at == SEPARATOR ? at : last;
    *(last ? last : path) = 0;
    return last ? last + 1 : path;
}

static int starts_with(const Char *text, const Char *start) {
    while (*start && *start == *text) start++, text++;
    return !*start;
}

// The setting `home` of a file such as pyvenv.cfg, where it is the real interpreter's folder.
static int home_in(const Char *folder, const Char *file, Path base) {
    static char text[4 * LONGEST_PATH] = "\n";
    JOIN(base, folder, file);
    text[1 + read_file(base, text + 1, sizeof text - 2)] = 0;
    for (char *at = text; *at; at++) {
        const char *key = "\nhome = ";
        char *value = at;
        while (*key && *key == *value) key++, value++;
        if (*key) continue;
        for (at = value; *at && *at != '\r' && *at != '\n';) at++;
        *at = 0;
        return from_utf8(value, base);
    }
    return 0;
}

// Loads the Python whose folder is `prefix`, of this minor version or else of any.
static int load_from(const Char *prefix, int wanted, Path program) {
    static Path base, path;
    int is_virtual = home_in(prefix, TEXT("/pyvenv.cfg"), base);
    for (int minor = NEWEST_MINOR; minor >= OLDEST_MINOR && *prefix; minor--) {
        const Char digits[] = {'0' + minor / 10, '0' + minor % 10, 0};
        if (wanted && minor != wanted) continue;
#ifdef _WIN32
        JOIN(program, prefix, is_virtual ? L"\\Scripts" : L"", L"\\python.exe");
        JOIN(path, is_virtual ? base : prefix, L"\\python3", digits, L".dll");
        if (exists(program) && (python = load(path))) return 1;
#else
        JOIN(program, prefix, "/bin/python3.", digits);
        JOIN(path, base, "/python3.", digits);
        static Path home;
        if (!exists(program) || !realpath(is_virtual && exists(path) ? path : program, home))
            continue;
        up(home), up(home);
        // A distribution keeps it in a folder that only the system's search knows.
        const char *folders[] = {"/lib/", "/lib64/", ""};
        for (int at = 0; at < (starts_with("/usr", home) ? 3 : 2); at++) {
            JOIN(path, *folders[at] ? home : "", folders[at], "libpython3.", digits, ".so.1.0");
            if ((python = load(path))) return 1;
        }
#endif
    }
    return 0;
}

// The one that is named, or shipped beside this library, or that anygpu is installed in.
static int find(const Char *library, Path program) {
    static Path prefix, folder;
    if (variable(TEXT("ANYGPU_PYTHON"), prefix, LONGEST_PATH)) return load_from(prefix, 0, program);
    JOIN(folder, library), up(folder);
    JOIN(prefix, folder, TEXT("/python"));
    if (load_from(prefix, 0, program)) return 1;
    if (home_in(folder, TEXT("/editable.cfg"), prefix) && load_from(prefix, 0, program)) return 1;
    up(folder), up(folder);
    if (!starts_with(up(folder), TEXT("anygpu"))) return 0;

    // The site is lib/python3.N/site-packages, or on Windows Lib or a user's Python3N in its place.
    int minor = 0;
    const Char *site = up(folder);
    if (starts_with(site, TEXT("site-packages")) || starts_with(site, TEXT("dist-packages"))) {
        const Char *name = up(folder), *digits = name + sizeof VERSIONED / sizeof(Char) - 1;
        if (starts_with(name, VERSIONED) && *digits)
            minor = (digits[0] - '0') * 10 + digits[1] - '0';
        if (SEPARATOR == '/') up(folder);
        if (load_from(folder, minor, program)) return 1;
    }
    // A user's site, or a folder of packages, lies apart from its Python.
    static Char search[8 * LONGEST_PATH];
    Char *entry = variable(TEXT("PATH"), search, 8 * LONGEST_PATH) ? search : 0;
    for (Char *end; entry; entry = end) {
        for (end = entry; *end && *end != LIST_SEPARATOR;) end++;
        end = *end ? (*end = 0, end + 1) : 0;
        JOIN(prefix, entry);
        if (!is_absolute(prefix)) continue;
        if (load_from(prefix, minor, program) || (up(prefix), load_from(prefix, minor, program)))
            return 1;
    }
    return 0;
}

// It is isolated: it reads none of Python's variables, and leaves signals and the locale alone.
static const char *start(Char *program) {
    static PyConfig config;
#ifdef _WIN32
    CALL(void, PyConfig_InitIsolatedConfig, (PyConfig *), &config);
    PyStatus status =
        CALL(PyStatus, PyConfig_SetArgv, (PyConfig *, size_t, Char **), &config, 1, &program);
#else
    struct { int others[7], utf8_mode, more[8]; } early;
    CALL(void, PyPreConfig_InitIsolatedConfig, (void *), &early);
    early.utf8_mode = 1;
    PyStatus status = CALL(PyStatus, Py_PreInitialize, (void *), &early);
    CALL(void, PyConfig_InitIsolatedConfig, (PyConfig *), &config);
    if (!status.type)
        status = CALL(PyStatus, PyConfig_SetBytesArgv, (PyConfig *, size_t, Char **), &config, 1,
                      &program);
#endif
    if (!status.type) status = CALL(PyStatus, Py_InitializeFromConfig, (PyConfig *), &config);
    if (status.type) return "anygpu found a Python that cannot start: its files may be damaged";
    CALL(void *, PyEval_SaveThread, (void));
    is_hosted = 1;
    return 0;
}

static const char *attach(const Char *library) {
    static Path program;
    static const char *failure;  // a Python that has failed to start cannot be started again
    if (failure) return failure;
    python = python ? python : loaded_python();
    if (python && CALL(int, Py_IsInitialized, (void))) return 0;
    if (!find(library, program))
        return "anygpu found no Python 3.11 or later with a shared library (libpython3.N.so.1.0 or "
               "python3N.dll). Register the provider's library where it is installed, ship a "
               "folder named `python` beside it, or set ANYGPU_PYTHON to a Python's folder";
    return failure = CALL(int, Py_IsInitialized, (void)) ? 0 : start(program);
}

EXPORT void *CreateEpFactories(const char *name, const OrtApiBase *base, const void *logger,
                               void **factories, size_t most, size_t *count) {
    static Path library;
    void *(*fail)(int, const char *) = base->GetApi(1)->CreateStatus, *status = 0;
    (void)name, (void)logger, (void)most;

    lock();
    const char *failure = pin_self(library) ? attach(library) : "anygpu cannot find itself";
    unlock();
    if (failure) return fail(ORT_FAIL, failure);

    int state = CALL(int, PyGILState_Ensure, (void));
    void *names = CALL(void *, Py_BuildValue, (const char *, ...), "{s(" PATH_FORMAT "iKKK)}",
                       "given", library, is_hosted, base, factories, count);
    void *code = CALL(void *, Py_CompileString, (const char *, const char *, int), HAND_OVER,
                      "<anygpu>", 257 /* Py_file_input */);
    void *result = 0, *text = 0;
    if (names && code)
        result = CALL(void *, PyEval_EvalCode, (void *, void *, void *), code, names, names);
    if (result) text = CALL(void *, PyDict_GetItemString, (void *, const char *), names, "failure");
    if (text) status = fail(ORT_FAIL, CALL(char *, PyBytes_AsString, (void *), text));
    if (!result) status = fail(ORT_FAIL, "anygpu's start was interrupted");
    CALL(void, PyErr_Clear, (void));
    void *owned[] = {result, code, names};
    for (int at = 0; at < 3; at++) CALL(void, Py_DecRef, (void *), owned[at]);
    CALL(void, PyGILState_Release, (int), state);
    return status;
}

// A factory lasts as long as the process. Python also points other callbacks that do nothing here.
EXPORT void *ReleaseEpFactory(void *factory) {
    (void)factory;
    return 0;
}

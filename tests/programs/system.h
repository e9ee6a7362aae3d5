/* What the target needs from each operating system, under one set of names. */
#include <stdint.h>
#include <string.h>

typedef unsigned long long u64;

#ifdef _WIN32
#include <windows.h>
#define EXPORT __declspec(dllexport)

static DWORD protection(const char *name) {
    if (!strcmp(name, "rw")) return PAGE_READWRITE;
    if (!strcmp(name, "r")) return PAGE_READONLY;
    if (!strcmp(name, "rx")) return PAGE_EXECUTE_READ;
    if (!strcmp(name, "rwx")) return PAGE_EXECUTE_READWRITE;
    if (!strcmp(name, "guard")) return PAGE_READWRITE | PAGE_GUARD;
    return PAGE_NOACCESS;
}

static u64 start_up(void) { return GetCurrentProcessId(); }
static void *map(u64 size) { return VirtualAlloc(NULL, size, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE); }
static void *reserve(u64 size) { return VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_NOACCESS); }
static int release(void *address, u64 size) { return VirtualFree(address, size, MEM_DECOMMIT); }
static void *find_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }
static void nap(u64 milliseconds) { Sleep(milliseconds); }

static int protect(void *address, u64 size, const char *name) {
    DWORD old;
    return VirtualProtect(address, size, protection(name), &old);
}

static void *load_library(const char *path) {
    WCHAR wide[1024];
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, 1024);
    return LoadLibraryW(wide);
}

static int start_thread(void *(*body)(void *)) {
    return CreateThread(NULL, 0, (LPTHREAD_START_ROUTINE)(void *)body, NULL, 0, NULL) != NULL;
}

#else
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>
#define EXPORT

static int protection(const char *name) {
    if (!strcmp(name, "rw")) return PROT_READ | PROT_WRITE;
    if (!strcmp(name, "r")) return PROT_READ;
    if (!strcmp(name, "rx")) return PROT_READ | PROT_EXEC;
    if (!strcmp(name, "rwx")) return PROT_READ | PROT_WRITE | PROT_EXEC;
    return PROT_NONE;
}

static u64 start_up(void) {
    prctl(PR_SET_PTRACER, getppid(), 0, 0, 0); /* under ptrace_scope 1, admit the test's other children */
    return getpid();
}

/* With a no-access page on either side, so that the kernel joins it to no other mapping. */
static void *map_as(u64 size, int access) {
    char *fenced = mmap(NULL, size + 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return fenced == MAP_FAILED || mprotect(fenced + 4096, size, access) ? NULL : fenced + 4096;
}

static void *map(u64 size) { return map_as(size, PROT_READ | PROT_WRITE); }
static void *reserve(u64 size) { return map_as(size, PROT_NONE); }
static int release(void *address, u64 size) { return !munmap(address, size); }
static void *find_symbol(void *library, const char *name) { return dlsym(library, name); }
static int protect(void *address, u64 size, const char *name) { return !mprotect(address, size, protection(name)); }
static void *load_library(const char *path) { return dlopen(path, RTLD_NOW); }

static void nap(u64 milliseconds) {
    struct timespec time = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    if (nanosleep(&time, NULL)) _exit(3); /* an interrupted sleep is harm that a test must see */
}

static int start_thread(void *(*body)(void *)) {
    pthread_t thread;
    return !pthread_create(&thread, NULL, body, NULL);
}
#endif

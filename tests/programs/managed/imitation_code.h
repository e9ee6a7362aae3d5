/* The part of imitation.c that compiles a method: Mono's table of code, and its list of unwind information. */
#ifdef _WIN32
#include <windows.h>
#define NEW_CODE() VirtualAlloc(NULL, 4096, MEM_COMMIT | MEM_RESERVE, PAGE_EXECUTE_READWRITE)
#else
#include <sys/mman.h>
#define NEW_CODE() mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
#endif

typedef struct { void *unused; const char *name; Class *klass; uint32_t token; } Method;
typedef struct { void *unused; Method *method; uint8_t *start; uint32_t unwind_index; int size; } JitInfo;
typedef struct {
    int users, count;
    uint8_t *end;
#ifndef OLD
    void *next_tombstone;
#endif
    JitInfo *records[64];
} Chunk;
typedef struct {
    Domain *domain;
    int count;
#ifndef OLD
    int valid;
#endif
    Chunk *chunks[1];
} CodeTable;
#ifdef OLD
typedef struct { uint32_t length; uint8_t instructions[20]; } *Unwind;
#else
typedef struct { uint32_t length; const uint8_t *instructions; } Unwind;
#endif

PLAIN(const char *, method_get_name, Method *x, x->name)
PLAIN(Class *, method_get_class, Method *x, x->klass)
PLAIN(uint32_t, method_get_token, Method *x, x->token)
PLAIN(void *, jit_info_get_code_start, JitInfo *x, x->start)
PLAIN(int, jit_info_get_code_size, JitInfo *x, x->size)
CHECKED(Method *, jit_info_get_method, JitInfo *x, x->method)

API Unwind *unwind_list;
API CodeTable *code_table;
API void (*callee)(void);

/* The owner's first method gets code with a frame pointer, which calls `callee`. In 32 bits, Mono swaps two numbers. */
static void compile(Class *owner) {
#ifdef __x86_64__
    static const uint8_t before[] = {0x55, 0x48, 0x8B, 0xEC, 0x48, 0x83, 0xEC, 0x40, 0x48, 0xB8};
    static const uint8_t rules[] = {0x0C, 7, 8, 0x90, 1, 0x41, 0x0E, 16, 0x86, 2, 0x43, 0x0D, 6, 0x1C, 0x0A};
#else
    static const uint8_t before[] = {0x55, 0x8B, 0xEC, 0x83, 0xEC, 0x48, 0xB8};
    static const uint8_t rules[] = {0x0C, 5, 4, 0x88, 1, 0x41, 0x0E, 8, 0x84, 2, 0x42, 0x0D, 4};
#endif
    void *place = &callee;
    uint8_t *start = NEW_CODE(), *end = start + sizeof before + P + 4;
    memcpy(start, before, sizeof before);
    memcpy(start + sizeof before, &place, P);
    memcpy(end - 4, "\xFF\x10\xC9\xC3", 4);
    unwind_list = calloc(4, sizeof(Unwind));
#ifdef OLD
    unwind_list[3] = malloc(sizeof *unwind_list[3]);
    unwind_list[3]->length = sizeof rules;
    memcpy(unwind_list[3]->instructions, rules, sizeof rules);
#else
    unwind_list[3] = (Unwind){sizeof rules, rules};
#endif
    JitInfo *record = NEW(JitInfo, NULL, NEW(Method, NULL, ".cctor", owner, 0x06000001), start, 3, end - start);
    Chunk *chunk = NEW(Chunk, 1, 1, end, .records = {record});
    domain.code = code_table = NEW(CodeTable, &domain, 1, .chunks = {chunk});
}

/* A heap like Boehm's. Each block of 4 KiB holds objects of one size, and its header is found through an index of two
   levels. Nothing moves. A free object is cleared, and its first word links it to the next. */
enum { BLOCK = 4096, BOTTOM = 1024, TOP = sizeof(void *) == 8 ? 2048 : 1024, GRANULE = 2 * sizeof(void *), HEAP_SIZE = 1 << 20 };

typedef struct {
    void *hb_next, *hb_prev, *hb_block;
    uint8_t hb_obj_kind, hb_flags;
    uint16_t hb_last_reclaimed;
    size_t hb_sz, hb_descr;
    void *hb_map;
    size_t hb_n_marks;
    char hb_marks[BLOCK / GRANULE / 8 + sizeof(void *)];
} BlockHeader;

typedef struct BottomIndex {
    BlockHeader *index[BOTTOM]; /* a small number, in a large object's later blocks, says how far back it begins */
    struct BottomIndex *asc_link, *desc_link;
    uintptr_t key;
#if UINTPTR_MAX > 0xFFFFFFFF
    struct BottomIndex *hash_link;
#endif
} BottomIndex;

static struct { char *next_block; void *free_lists[BLOCK / GRANULE]; BottomIndex *highest, *all_nils, *top_index[TOP]; } gc;

static BlockHeader **header_slot(void *block) {
    uintptr_t key = (uintptr_t)block >> 22;
    BottomIndex **top = gc.top_index + key % TOP;
    if (*top == gc.all_nils) {
        *top = map(sizeof **top);
        (*top)->key = key;
        (*top)->desc_link = gc.highest; /* this heap only grows upwards */
        if (gc.highest) gc.highest->asc_link = *top;
        gc.highest = *top;
#if UINTPTR_MAX > 0xFFFFFFFF
        (*top)->hash_link = gc.all_nils;
#endif
    }
    return (*top)->index + (uintptr_t)block / BLOCK % BOTTOM;
}

static void start_heap(void) {
    gc.next_block = map(HEAP_SIZE);
    gc.all_nils = map(sizeof(BottomIndex));
    for (int n = 0; n < TOP; n++) gc.top_index[n] = gc.all_nils;
}

static char *new_blocks(size_t object_size) {
    char *block = gc.next_block;
    BlockHeader *header = calloc(1, sizeof *header);
    *header = (BlockHeader){.hb_block = block, .hb_obj_kind = 1, .hb_sz = object_size};
    for (uintptr_t n = 0; n * BLOCK < object_size; n++, gc.next_block += BLOCK)
        *header_slot(gc.next_block) = n ? (BlockHeader *)n : header;
    return block;
}

static void gc_free(void *object) {
    size_t size = (*header_slot(object))->hb_sz;
    memset(object, 0, size);
    *(void **)object = gc.free_lists[size / GRANULE];
    gc.free_lists[size / GRANULE] = object;
}

static void *gc_allocate(size_t wanted) {
    size_t size = rounded(wanted, GRANULE);
    if (size > BLOCK / 2) return new_blocks(size);
    void **list = gc.free_lists + size / GRANULE;
    if (!*list) {
        char *block = new_blocks(size);
        for (size_t at = 0; at + size <= BLOCK; at += size) gc_free(block + at);
    }
    void **object = *list;
    *list = *object;
    *object = NULL;
    return object;
}

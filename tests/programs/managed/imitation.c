/* An imitation of Unity's Mono: its accessors and structures, with offsets that no real build has. With OLD it is like
   mono.dll, whose dictionaries have three arrays, whose vtables point to their static data, and whose domains list none. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define API __declspec(dllexport)
#else
#define API
#endif
#define P ((int)sizeof(void *))
enum { I4 = 8, I8 = 10, STRING = 14, VALUETYPE = 17, CLASS = 18, GENERICINST = 21, OBJECT = 28, SZARRAY = 29 };
enum { STATIC = 0x10, LITERAL = 0x40, BUCKETS = 7 };

typedef struct Class Class;
typedef struct { void *data; unsigned attrs : 16, type : 8; } Type;
typedef struct { const char *name; void *unused; Class *parent; Type *type; int offset; } Field;
typedef struct { const void *base; unsigned rows : 24, row_size : 8; uint32_t columns; } Table;
typedef struct { void *hash, *key, *next; int size, entries; Class **buckets; } Cache;
typedef struct {
    void *unused[5];
    const char *guid, *name, *strings, *blobs;
    Table tables[45];
    Cache classes;
} Image;
typedef struct { void *unused[3]; Image *image; } Assembly;
typedef struct Node { Assembly *data; struct Node *next; } Node;
typedef struct { void **data; unsigned length; } Pointers;
typedef struct { void *unused[2]; Pointers *vtables; } Manager;
typedef struct { void *unused[9]; Manager *manager; void *code, *code_ahead; } Domain;
typedef struct {
    Class *klass;
    void *unused[2];
    Domain *domain;
#ifdef OLD
    void *data;
    unsigned remote : 1, initialized : 1;
#else
    uint8_t rank, initialized;
    void *slots[4];
#endif
} VTable;
typedef struct { uint16_t highest; VTable *vtables[1]; } Info;
struct Class {
    void *unused[3];
    const char *space, *name;
    Image *image;
    Class *parent, *nested_in, *element;
    uint8_t flags, rank;
    int vtable_size, size;
    uint32_t token;
    Info *info;
    Type type;
    Field *fields;
    int first_field, field_count;
    Class *next;
};
typedef struct { unsigned id, count : 22; Type *types[2]; } Arguments;
typedef struct { Class *definition; Arguments *arguments; void *unused[2]; Class *instance; } Generic;

/* Tests damage these by name. */
API Domain *root;
API Node *assemblies;
API Class *player, *entity, *list;
API struct { Image *corlib; Class *object, *string, *int32, *enumeration, *exception, *thread; } defaults;

static void *vtables[64];
static Pointers all_vtables = {vtables, 0};
static Manager manager = {.vtables = &all_vtables};
static Domain domain;
static volatile int state;

/* Newer runtimes tell the collector when a thread comes in and leaves. */
__attribute__((noinline)) API int enter(void **mark) { return mark && state++ ? state : 0; }
__attribute__((noinline)) API void leave(int cookie) { if (cookie) state--; }
#define PLAIN(type, name, argument, value) API type mono_##name(argument) { return value; }
#define CHECKED(type, name, argument, value) API type mono_##name(argument) { if (!x) abort(); return value; }
#define WRAPPED(type, name, argument, value) \
    API type mono_##name(argument) { void *mark; int cookie = enter(&mark); type v = value; leave(cookie); return v; }

__attribute__((noinline)) static Image *image_of(Assembly *x) { return x->image; }
WRAPPED(const char *, class_get_name, Class *x, x->name)
WRAPPED(const char *, class_get_namespace, Class *x, x->space)
WRAPPED(Class *, class_get_parent, Class *x, x->parent)
WRAPPED(Image *, assembly_get_image, Assembly *x, image_of(x))
CHECKED(Image *, class_get_image, Class *x, x->image)
CHECKED(int, class_instance_size, Class *x, x->size)
CHECKED(Type *, field_get_type, Field *x, x->type)
PLAIN(Class *, class_get_nesting_type, Class *x, x->nested_in)
PLAIN(Class *, class_get_element_class, Class *x, x->element)
PLAIN(int, class_get_rank, Class *x, x->rank)
PLAIN(uint32_t, class_get_type_token, Class *x, x->token)
PLAIN(Type *, class_get_type, Class *x, &x->type)
PLAIN(int, type_get_type, Type *x, x->type)
PLAIN(const char *, field_get_name, Field *x, x->name)
PLAIN(Class *, field_get_parent, Field *x, x->parent)
PLAIN(int, field_get_offset, Field *x, x->offset)
PLAIN(const char *, image_get_name, Image *x, x->name)
PLAIN(const char *, image_get_guid, Image *x, x->guid)
PLAIN(Domain *, get_root_domain, void, root)
PLAIN(Image *, get_corlib, void, defaults.corlib)
PLAIN(Class *, get_object_class, void, defaults.object)
PLAIN(Class *, get_string_class, void, defaults.string)
PLAIN(Class *, get_int32_class, void, defaults.int32)
PLAIN(Class *, get_enum_class, void, defaults.enumeration)
PLAIN(Class *, get_exception_class, void, defaults.exception)
PLAIN(Class *, get_thread_class, void, defaults.thread)
#ifdef OLD
#define STATIC_DATA(vtable) (vtable)->data
#else
#define STATIC_DATA(vtable) (vtable)->slots[(vtable)->klass->vtable_size]
#endif
CHECKED(void *, vtable_get_static_field_data, VTable *x, STATIC_DATA(x))
API Table *mono_image_get_table_info(Image *x, int table) { return table < 0 || table > 44 ? NULL : &x->tables[table]; }
API const char *mono_metadata_string_heap(Image *x, uint32_t index) { return x->strings + index; }
API const char *mono_metadata_blob_heap(Image *x, uint32_t index) { return x->blobs + index; }
API void mono_runtime_class_init(VTable *x) { if (!x->initialized) enter((void **)x); }
API void mono_assembly_foreach(void (*visit)(Assembly *)) {
    enter(NULL);
    for (Node *node = assemblies; node; node = node->next) visit(node->data);
}
static Class **next_of(Class *x) { return &x->next; }

#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

#include "imitation_code.h"

static Image *new_image(const char *name) {
    Image *image = NEW(Image, .name = name, .guid = name);
    image->classes = (Cache){enter, leave, next_of, BUCKETS, 0, calloc(BUCKETS, P)};
    assemblies = NEW(Node, NEW(Assembly, .image = image), assemblies);
    return image;
}

static Class *new_class(Image *image, const char *space, const char *name, Class *parent, int type) {
    Class *x = NEW(Class, .space = space, .name = name, .image = image, .parent = parent, .vtable_size = 3);
    x->size = parent ? parent->size : 2 * P;
    x->element = x;
    x->type = (Type){x, 0, type};
    x->info = NEW(Info, 0, {NEW(VTable, .klass = x, .domain = &domain, .initialized = 1)});
    STATIC_DATA(x->info->vtables[0]) = calloc(4, P);
    vtables[all_vtables.length++] = x->info->vtables[0];
    if (type != GENERICINST && type != SZARRAY) {
        x->token = 0x02000000 + ++image->classes.entries;
        x->next = image->classes.buckets[x->token % BUCKETS];
        image->classes.buckets[x->token % BUCKETS] = x;
    }
    return x;
}

/* Returns its offset. Each field has eight bytes, but for those of a string. */
static int add(Class *x, const char *name, Class *type, int attrs) {
    int offset = attrs ? 0 : x->size;
    x->fields = x->fields ? x->fields : calloc(8, sizeof(Field));
    x->fields[x->field_count++] = (Field){name, NULL, x, NEW(Type, type->type.data, attrs, type->type.type), offset};
    x->size += attrs ? 0 : x == defaults.string ? 4 : 8;
    if (x->type.type == GENERICINST) ((Generic *)x->type.data)->definition->field_count = x->field_count;
    return offset;
}

static Class *array_of(Class *item) {
    Class *x = new_class(item->image, "", "[]", defaults.object, SZARRAY);
    x->type.data = x->element = item;
    x->rank = 1;
    return x;
}

static Class *instance_of(Class *definition, Class *first, Class *second) {
    Class *x = new_class(definition->image, definition->space, definition->name, definition->parent, GENERICINST);
    x->type.data = NEW(Generic, definition, NEW(Arguments, 1, second ? 2 : 1, {&first->type, &second->type}), {0}, x);
    return x;
}

#define AT(type, object, offset) (*(type *)((char *)(object) + (offset)))

static void *new_object(Class *x) {
    void *object = calloc(1, 256);
    AT(VTable *, object, 0) = x->info->vtables[0];
    return object;
}

static void *new_array(Class *x, int length, const void *items, int size) {
    char *array = new_object(x);
    AT(int, array, 3 * P) = length;
    memcpy(array + 4 * P, items, size);
    return array;
}

static void *new_string(const char *text) {
    void *string = new_object(defaults.string);
    for (int at = 0; text[at]; at++) AT(uint16_t, string, 2 * P + 4 + 2 * at) = text[at];
    AT(int, string, 2 * P) = strlen(text);
    return string;
}

/* Adds a field to a class, and gives it a value in one object. */
#define SET(x, object, name, type, c_type, value) (AT(c_type, object, add(x, name, type, 0)) = (value))
#define SET_ARRAY(x, object, name, item, length, ...) do { \
    Class *array = array_of(item); \
    SET(x, object, name, array, void *, new_array(array, length, __VA_ARGS__, sizeof(__VA_ARGS__))); } while (0)

static void *new_dictionary(Class *x, Class *value_type) {
    void *object = new_object(x);
    Class *int32 = defaults.int32, *slot = new_class(x->image, "", "Slot", value_type, VALUETYPE);
#ifdef OLD
    add(slot, "HashCode", int32, 0);
    SET_ARRAY(x, object, "linkSlots", slot, 3, (int64_t[]){-5, 0, -7});
    SET_ARRAY(x, object, "keySlots", defaults.string, 3, (void *[]){new_string("bolt"), NULL, new_string("arrow")});
    SET_ARRAY(x, object, "valueSlots", int32, 3, (int[]){4, 0, 9});
    SET(x, object, "touchedSlots", int32, int, 3);
#else
    add(slot, "hashCode", int32, 0), add(slot, "next", int32, 0);
    add(slot, "key", defaults.string, 0), add(slot, "value", int32, 0);
    int64_t bolt = (intptr_t)new_string("bolt"), arrow = (intptr_t)new_string("arrow");
    SET_ARRAY(x, object, "_entries", slot, 4, (int64_t[]){5, -1, bolt, 4, 6, -2, 0, 0, 7, 0, arrow, 9});
    SET(x, object, "_count", int32, int, 3);
#endif
    return object;
}

/* The game's first class is an enum with two constants, and its second has a static constructor. */
static void describe(Image *game) {
    static const uint16_t types[] = {0, 1, 0, 0, 1, 1, 0, 15, 0, 0, 3, 1, 0, 0, 0, 0, 3, 2, 0, 0, 0, 0, 3, 2};
    static const uint16_t fields[] = {0, 6, 0, 0, 10, 0}, methods[] = {1, 0, 0, 20, 11};
    static const uint8_t constants[] = {I4, 0, 1 << 2, 1, I4, 0, 2 << 2, 6};
    game->strings = "\0Team\0Red\0Blue\0Slow\0.cctor";
    game->blobs = "\0\4\0\0\0\0\4\2\0\0\0\3\0\0\1";
    game->tables[2] = (Table){types, 4, 12, 6 << 24 | 0x555};
    game->tables[4] = (Table){fields, 2, 6, 3 << 24 | 0x15};
    game->tables[6] = (Table){methods, 1, 10, 5 << 24 | 0x155};
    game->tables[11] = (Table){constants, 2, 4, 4 << 24};
}

__attribute__((constructor)) static void start(void) {
    const char *collections = "System.Collections.Generic";
    Image *corlib = defaults.corlib = new_image("mscorlib"), *game = new_image("Assembly-CSharp");
    Class *object = defaults.object = new_class(corlib, "System", "Object", NULL, OBJECT);
    Class *value_type = new_class(corlib, "System", "ValueType", object, CLASS);
    Class *int32 = defaults.int32 = new_class(corlib, "System", "Int32", value_type, I4);
    Class *string = defaults.string = new_class(corlib, "System", "String", object, STRING);
    defaults.enumeration = new_class(corlib, "System", "Enum", value_type, CLASS);
    defaults.exception = defaults.thread = new_class(corlib, "System", "Exception", object, CLASS);
    add(int32, "m_value", int32, 0);
    add(string, "length", int32, 0), add(string, "start_char", int32, 0), add(string, "Empty", string, STATIC);

    describe(game);
    Class *team = new_class(game, "Game", "Team", defaults.enumeration, VALUETYPE);
    team->element = int32;
    Class *slow = new_class(game, "Game", "Slow", object, CLASS);
    add(slow, "Value", int32, STATIC);
    compile(slow);
    slow->info->vtables[0]->initialized = 0;
    entity = new_class(game, "Game", "Entity", object, CLASS);
    int id = add(entity, "id", int32, 0);
    player = new_class(game, "Game", "Player", entity, CLASS);
    list = instance_of(new_class(corlib, collections, "List`1", object, CLASS), string, NULL);
    Class *dictionary = instance_of(new_class(corlib, collections, "Dictionary`2", object, CLASS), string, int32);

    void *local = new_object(player), *names = new_object(list);
    SET_ARRAY(list, names, "_items", string, 4, (void *[]){new_string("Ann"), new_string("Bob")});
    SET(list, names, "_size", int32, int, 2);
    AT(int, local, id) = 7;
    SET(player, local, "health", int32, int, 731);
    SET(player, local, "team", team, int, 2);
    SET(player, local, "names", list, void *, names);
    SET(player, local, "ammo", dictionary, void *, new_dictionary(dictionary, value_type));
    AT(void *, STATIC_DATA(player->info->vtables[0]), add(player, "Local", player, STATIC)) = local;
#ifndef OLD
    domain.manager = &manager;
#endif
    (void)manager;
    root = &domain;
}

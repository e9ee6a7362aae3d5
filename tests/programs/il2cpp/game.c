/* A stand-in for the GameAssembly library of a Unity game. The tests call the exports at the end. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include "../system.h"

#ifdef _WIN32
#define PUBLIC EXPORT
#else
#define PUBLIC __attribute__((visibility("default")))
#endif

enum { MODULE, OBJECT, VALUE_TYPE, ENUM, BOOL_, CHAR16, BYTE_, INT_, LONG_, FLOAT_, DOUBLE_, STRING, ARRAY, LIST, DICTIONARY, ENTRY,
       VECTOR, MOOD, TEAM, ENTITY, PLAYER, STATS, ITEM, BOSS, SINGLETON, SHOP, UNUSED, LAZY, GAME_UTIL, ADDON_UTIL, FILLERS };

#include "structures.inc"
#include "converter.inc"
#include "heap.inc"
#include "runtime.inc"

#define FIELD(type, object, name) (*(type *)((char *)(object) + field_named(((Object *)(object))->klass, name)->offset))
#define STATIC_FIELD(type, klass, name) (*(type *)(initialise(klass)->static_fields + field_named(klass, name)->offset))
#define METHOD __attribute__((noipa)) static

typedef struct { float x, y, z; } Vector;
static int health_offset, int_list, item_list, vector_list, int_to_float, string_to_item, shop_base, ints, grid;
static volatile int ticks;

METHOD int Player_Hurt(char *self, int damage) { return *(volatile int *)(self + health_offset) -= damage; }
METHOD void Player_Sleep(void) { for (;; ticks++) nap(20); }
METHOD void *Player_Update(void *self) { Player_Sleep(); return (void *)(intptr_t)ticks; }
METHOD int Player_HealByInt(void) { return ticks + 1; }
METHOD int Player_HealByFloat(void) { return ticks + 2; }
METHOD int returns_one(void) { return 1; } /* three methods, which the linker has folded */
METHOD int List_Add(void) { return ticks + 3; }

static void define_number(int index, int kind, const char *name) {
    define(index, kind, "System", name, VALUE_TYPE, IS_VALUE);
    field("m_value", index, 0);
}

static void define_corlib(void) {
    begin_image(MODULE);
    define(MODULE, CLASS, "", "<Module>", NONE, 0);
    define(OBJECT, OBJECT_, "System", "Object", NONE, 0);
    define(VALUE_TYPE, CLASS, "System", "ValueType", OBJECT, 0);
    define(ENUM, CLASS, "System", "Enum", VALUE_TYPE, 0);
    define_number(BOOL_, BOOLEAN_, "Boolean");
    define_number(CHAR16, CHAR_, "Char");
    define_number(BYTE_, U1, "Byte");
    define_number(INT_, I4, "Int32");
    define_number(LONG_, I8, "Int64");
    define_number(FLOAT_, R4, "Single");
    define_number(DOUBLE_, R8, "Double");
    define(STRING, STRING_, "System", "String", OBJECT, 0);
    field(VERSION >= 29 ? "_stringLength" : "m_stringLength", INT_, 0);
    field(VERSION >= 29 ? "_firstChar" : "m_firstChar", CHAR16, 0);
    field("Empty", STRING, STATIC);
    define(ARRAY, CLASS, "System", "Array", OBJECT, 0);

    define(LIST, CLASS, "System.Collections.Generic", "List`1", OBJECT, 0);
    int t = type_parameters("T", NULL);
    field("_items", array_of(t), 0);
    field("_size", INT_, 0);
    field("_version", INT_, 0);
    field("_syncRoot", OBJECT, 0);
    int_list = instance_of(LIST, INT_, NONE);
    generic_method(0, method("Add", NULL, t), int_list, List_Add);
    generic_method(1, method("IsMutable", NULL, NONE), int_list, returns_one);

    define(DICTIONARY, CLASS, "System.Collections.Generic", "Dictionary`2", OBJECT, 0);
    t = type_parameters("TKey", "TValue");
    field(&"_buckets"[VERSION < 29], ints = array_of(INT_), 0);
    field(&"_entries"[VERSION < 29], array_of(instance_of(ENTRY, t, t + 1)), 0);
    field(&"_count"[VERSION < 29], INT_, 0);
    if (VERSION < 29) field("version", INT_, 0);
    field(&"_freeList"[VERSION < 29], INT_, 0);
    field(&"_freeCount"[VERSION < 29], INT_, 0);
    if (VERSION >= 29) field("_version", INT_, 0);
    define(ENTRY, VALUETYPE, "", "Entry", VALUE_TYPE, IS_VALUE);
    current->declaringTypeIndex = DICTIONARY;
    t = type_parameters("TKey", "TValue");
    field("hashCode", INT_, 0);
    field("next", INT_, 0);
    field("key", t, 0);
    field("value", t + 1, 0);
}

static void define_enum(int index, const char *name, int base) {
    define(index, VALUETYPE, "Game", name, ENUM, IS_VALUE | IS_ENUM);
    current->elementTypeIndex = base;
    field("value__", base, 0);
}

static void define_game(void) {
    static ArrayType two_dimensions = {type_data + INT_, 2};
    begin_image(VECTOR);
    define(VECTOR, VALUETYPE, "UnityEngine", "Vector3", VALUE_TYPE, IS_VALUE);
    field("x", FLOAT_, 0), field("y", FLOAT_, 0), field("z", FLOAT_, 0);
    define_enum(MOOD, "Mood", INT_);
    constant("Sad", MOOD, INT_, -3), constant("Calm", MOOD, INT_, 0);
    constant("Angry", MOOD, INT_, 300), constant("Wild", MOOD, INT_, 70000);
    define_enum(TEAM, "Team", BYTE_);
    constant("Red", TEAM, BYTE_, 1), constant("Blue", TEAM, BYTE_, 200);
    define(ENTITY, CLASS, "Game", "Entity", OBJECT, 0);
    field("id", LONG_, 0);
    field("alive", BOOL_, 0);
    define(STATS, VALUETYPE, "", "Stats", VALUE_TYPE, IS_VALUE);
    current->declaringTypeIndex = PLAYER;
    field("level", BYTE_, 0);
    field("speed", DOUBLE_, 0);

    define(PLAYER, CLASS, "Game", "Player", ENTITY, HAS_CCTOR);
    field("Local", PLAYER, STATIC), field("Count", INT_, STATIC), field("Scratch", INT_, PER_THREAD);
    constant("MaxHealth", INT_, INT_, 1000);
    field("team", TEAM, 0), field("health", INT_, 0), field("name", STRING, 0), field("mood", MOOD, 0);
    field("position", VECTOR, 0), field("stats", STATS, 0), field("target", ENTITY, 0);
    field("scores", ints, 0), field("grid", grid = kind_of(ARRAY_, &two_dimensions), 0), field("levels", int_list, 0);
    field("items", item_list = instance_of(LIST, ITEM, NONE), 0);
    field("path", vector_list = instance_of(LIST, VECTOR, NONE), 0);
    field("cooldowns", int_to_float = instance_of(DICTIONARY, INT_, FLOAT_), 0);
    field("worn", string_to_item = instance_of(DICTIONARY, STRING, ITEM), 0);
    field("unmade", instance_of(LIST, DOUBLE_, NONE), 0);
    field("<Gold>k__BackingField", INT_, 0);
    method("Hurt", Player_Hurt, INT_), method("Update", Player_Update, NONE), method("Sleep", Player_Sleep, NONE);
    method("Heal", Player_HealByInt, INT_), method("Heal", Player_HealByFloat, FLOAT_);
    method("IsHuman", returns_one, NONE), method("Abstract", NULL, NONE);

    define(ITEM, CLASS, "Game", "Item", OBJECT, 0);
    field("name", STRING, 0);
    method("CanDrop", returns_one, NONE);
    define(BOSS, CLASS, "Game", "Boss", PLAYER, 0);
    field("rage", FLOAT_, 0);
    define(SINGLETON, CLASS, "Game", "Singleton`1", OBJECT, 0);
    field("Instance", type_parameters("T", NULL), STATIC);
    field("ready", BOOL_, 0);
    shop_base = instance_of(SINGLETON, SHOP, NONE);
    define(SHOP, CLASS, "Game", "Shop", shop_base, 0);
    field("coins", INT_, 0);
    define(UNUSED, CLASS, "Game", "Unused", ENTITY, 0);
    field("Total", INT_, STATIC), field("weight", FLOAT_, 0);
    define(LAZY, CLASS, "Game", "Lazy", OBJECT, HAS_CCTOR);
    field("Seed", INT_, STATIC);
    define(GAME_UTIL, CLASS, "", "Util", OBJECT, 0);
    field("first", INT_, 0);

    begin_image(ADDON_UTIL);
    define(ADDON_UTIL, CLASS, "", "Util", OBJECT, 0);
    field("second", DOUBLE_, 0);
    for (int n = FILLERS; n < CLASSES; n++) {
        char name[32];
        sprintf(name, "Filler%d", n);
        define(n, CLASS, "Addons", name, OBJECT, 0);
        field("a", INT_, 0), field("b", STRING, 0);
        method("Run", NULL, NONE);
    }
}

static Object *new_list(int type, int count, int room, const void *elements) {
    Object *list = new_object(type);
    FIELD(Array *, list, "_items") = new_array(field_named(list->klass, "_items")->type, room, elements);
    FIELD(int, list, "_size") = count;
    return list;
}

static Object *new_dictionary(int type, int count, int removed, const void *slots) {
    Object *dictionary = new_object(type);
    const Type *entries = field_named(dictionary->klass, &"_entries"[VERSION < 29])->type;
    initialise(class_of(entries->data));
    FIELD(Array *, dictionary, &"_entries"[VERSION < 29]) = new_array(entries, count, slots);
    FIELD(int, dictionary, &"_count"[VERSION < 29]) = count;
    FIELD(int, dictionary, &"_freeCount"[VERSION < 29]) = removed;
    return dictionary;
}

static Object *new_item(const char *name) {
    Object *item = new_object(ITEM);
    FIELD(String *, item, "name") = new_string(name);
    return item;
}

static Object *new_player(int type, const char *name, int health) {
    Object *player = new_object(type);
    FIELD(String *, player, "name") = new_string(name);
    FIELD(int, player, "health") = health;
    FIELD(char, player, "alive") = 1;
    return player;
}

static void equip(Object *player) {
    Object *items[] = {new_item("Sword"), new_item("Key"), NULL};
    struct { int hash, next, key; float value; } cooldowns[] = {{7, -1, 7, 1.5}, {-1, -1, 0, 0}, {9, -1, 9, 2.5}};
    struct { int hash, next; String *key; Object *value; } worn[] = {{5, -1, new_string("hand"), items[0]}};
    FIELD(int64_t, player, "id") = 1LL << 40;
    FIELD(uint8_t, player, "team") = 200;
    FIELD(int, player, "mood") = 300;
    FIELD(int, player, "<Gold>k__BackingField") = 55;
    FIELD(Vector, player, "position") = (Vector){1, 2, 3};
    FIELD(uint8_t, player, "stats") = 4;
    (&FIELD(double, player, "stats"))[1] = 0.25;
    FIELD(Array *, player, "scores") = new_array(types[ints], 3, (int[]){10, 20, 30});
    FIELD(Array *, player, "grid") = new_array(types[grid], 6, (int[]){1, 2, 3, 4, 5, 6});
    FIELD(Array *, player, "grid")->bounds = memcpy(gc_allocate(2 * sizeof(ArrayBounds)), (ArrayBounds[]){{2}, {3}}, 2 * sizeof(ArrayBounds));
    FIELD(Object *, player, "levels") = new_list(int_list, 3, 4, (int[]){5, -6, 7, 99});
    FIELD(Object *, player, "items") = new_list(item_list, 2, 3, items);
    FIELD(Object *, player, "path") = new_list(vector_list, 2, 2, (Vector[]){{1, 2, 3}, {4, 5, 6}});
    FIELD(Object *, player, "cooldowns") = new_dictionary(int_to_float, 3, 1, cooldowns);
    FIELD(Object *, player, "worn") = new_dictionary(string_to_item, 1, 0, worn);
}

static Class *run_cctor(int type) {
    Class *klass = initialise(class_of(types[type]));
    klass->cctor_started = klass->cctor_finished = 1;
    return klass;
}

#define LOCAL STATIC_FIELD(Object *, class_of(types[PLAYER]), "Local")
#define COMMAND(name) PUBLIC u64 game_##name(u64 number)

/* Takes the address of the metadata's path, and returns the local player. */
COMMAND(start) {
    File *built = file = calloc(1, sizeof *file);
    used.types = CLASSES;
    define_corlib();
    define_game();
    finish_converting((char *)(uintptr_t)number);
    free(memset(built, 0, sizeof *built));
    il2cpp_init((char *)(uintptr_t)number);

    STATIC_FIELD(int, run_cctor(PLAYER), "Count") = 3;
    health_offset = field_named(class_of(types[PLAYER]), "health")->offset;
    equip(LOCAL = new_player(PLAYER, "Zo\xEB", 731));
    FIELD(Object *, LOCAL, "target") = new_player(BOSS, "Dragon", 5000);
    FIELD(float, FIELD(Object *, LOCAL, "target"), "rage") = 0.5;
    new_player(PLAYER, "Bob", 100);
    gc_free(new_player(PLAYER, "Gone", 0));
    Object *shop = STATIC_FIELD(Object *, class_of(types[shop_base]), "Instance") = new_object(SHOP);
    FIELD(int, shop, "coins") = 12;
    initialise(class_of(types[LAZY]));
    return (uintptr_t)LOCAL;
}

COMMAND(hurt) { return Player_Hurt((char *)LOCAL, number); }
COMMAND(respawn) { return (uintptr_t)(LOCAL = new_player(PLAYER, "Again", number)); }
COMMAND(collect) { return gc_free((void *)(uintptr_t)number), 1; }
COMMAND(update) { return start_thread(Player_Update); }
COMMAND(use_lazy) { return STATIC_FIELD(int, run_cctor(LAZY), "Seed") = number; }
COMMAND(use_unused) { return STATIC_FIELD(int, run_cctor(UNUSED), "Total") = number; }
COMMAND(metadata) { return (uintptr_t)file; }

/* The truth, by the runtime's own API: lines of "class field offset" and "method address". */
COMMAND(truth) {
    static char lines[8192];
    char *end = lines;
    int laid_out[] = {STRING, VECTOR, ENTITY, PLAYER, STATS, ITEM, BOSS, SHOP, int_list, int_to_float};
    for (unsigned n = 0; n < sizeof laid_out / sizeof *laid_out; n++) {
        Class *klass = initialise(il2cpp_class_from_type(types[laid_out[n]]));
        for (FieldInfo *it = klass->fields; it < klass->fields + il2cpp_class_num_fields(klass); it++)
            if (!(il2cpp_field_get_type(it)->attrs & STATIC))
                end += sprintf(end, "%s %s %d\n", il2cpp_class_get_name(klass), il2cpp_field_get_name(it), (int)il2cpp_field_get_offset(it));
    }
    sprintf(end, "code Hurt %llu\ncode Heal %llu\ncode folded %llu\ncode Add %llu\n", (u64)(uintptr_t)Player_Hurt,
        (u64)(uintptr_t)Player_HealByFloat, (u64)(uintptr_t)returns_one, (u64)(uintptr_t)List_Add);
    return (uintptr_t)lines;
}

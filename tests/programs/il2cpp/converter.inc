/* What il2cpp.exe does as it builds a game: it makes global-metadata.dat and the library's tables. */
#ifndef CLASSES
#define CLASSES 200
#endif
enum { MEMBERS = 2 * CLASSES + 200, TYPES = 3 * CLASSES + 400, IMAGES = 3, GENERICS = 32, GENERIC_METHODS = 2, NONE = -1 };

typedef struct {
    Header header;
    char literals[9000], strings[32 * CLASSES + 8000];
    MethodDefinition methods[MEMBERS];
    FieldDefaultValue defaults[16];
    uint8_t default_data[128];
    ParameterDefinition parameters[16];
    FieldDefinition fields[MEMBERS];
    GenericParameter generic_parameters[16];
    GenericContainer containers[8];
    TypeDefinition definitions[CLASSES];
    ImageDefinition images[IMAGES];
} File;

static File *file;
static struct { int strings, methods, defaults, default_data, parameters, fields, generic_parameters, containers, types, generics, images; } used;
static Type type_data[TYPES], *types[TYPES];
static GenericClass generic_class_data[GENERICS], *generic_classes[GENERICS];
static GenericInst inst_data[GENERICS], *insts[GENERICS];
static const Type *argument_data[GENERICS][2];
static int32_t offset_data[MEMBERS], *field_offsets[CLASSES];
static Sizes size_data[CLASSES], *sizes[CLASSES];
static MethodSpec method_specs[GENERIC_METHODS];
static GenericMethodFunctions generic_method_table[GENERIC_METHODS];
static Code method_pointers[IMAGES][MEMBERS], generic_method_pointers[GENERIC_METHODS];
static CodeGenModule modules[IMAGES] = {{"mscorlib.dll"}, {"Assembly-CSharp.dll"}, {"Addons.dll"}};
static CodeGenModule *const module_list[IMAGES] = {modules + 2, modules + 1, modules}; /* sorted by name */

static const MetadataRegistration metadata_registration = {
    GENERICS, generic_classes, GENERICS, insts, GENERIC_METHODS, generic_method_table, TYPES, types,
    GENERIC_METHODS, method_specs, CLASSES, field_offsets, CLASSES, sizes};
static const CodeRegistration code_registration = {
    .genericMethodPointersCount = GENERIC_METHODS, .genericMethodPointers = generic_method_pointers,
    .codeGenModulesCount = IMAGES, .codeGenModules = module_list};

static int text(const char *string) {
    int at = used.strings;
    used.strings += strlen(strcpy(file->strings + at, string)) + 1;
    return at;
}

static int add_type(Type type) {
    type_data[used.types] = type;
    return used.types++;
}

static int kind_of(int kind, const void *data) { return add_type((Type){(void *)data, 0, kind}); }
static int array_of(int element) { return kind_of(SZARRAY, type_data + element); }

static GenericClass generic_of(int definition, const GenericInst *inst) {
#if VERSION == 24
    return (GenericClass){definition, inst};
#else
    return (GenericClass){type_data + definition, inst};
#endif
}

/* The type of definition N has the index N. */
static int instance_of(int definition, int first, int second) {
    int n = used.generics++;
    argument_data[n][0] = type_data + first;
    argument_data[n][1] = second == NONE ? NULL : type_data + second;
    inst_data[n] = (GenericInst){second == NONE ? 1 : 2, argument_data[n]};
    generic_class_data[n] = generic_of(definition, inst_data + n);
    return kind_of(GENERICINST, generic_class_data + n);
}

static TypeDefinition *current;

static void begin_image(int first) {
    if (used.images) file->images[used.images - 1].typeCount = first - file->images[used.images - 1].typeStart;
    file->images[used.images] = (ImageDefinition){text(modules[used.images].moduleName), used.images, first, CLASSES - first, NONE, 0, NONE, 1};
    modules[used.images].methodPointers = method_pointers[used.images];
    used.images++;
}

static void define(int index, int kind, const char *namespaze, const char *name, int parent, int bits) {
    current = file->definitions + index;
    *current = (TypeDefinition){.nameIndex = text(name), .namespaceIndex = text(namespaze), .byvalTypeIndex = index,
        .declaringTypeIndex = NONE, .parentIndex = parent, .elementTypeIndex = index, .genericContainerIndex = NONE,
        .flags = 0x100001, .fieldStart = NONE, .methodStart = NONE, .bitfield = bits,
        .token = 0x2000001 + index - file->images[used.images - 1].typeStart};
    type_data[index] = (Type){(void *)(intptr_t)index, 0, kind};
}

/* Returns the type of the first parameter, which that of the second follows. */
static int type_parameters(const char *first, const char *second) {
    int types_before = used.types, count = second ? 2 : 1;
    current->genericContainerIndex = used.containers;
    file->containers[used.containers] = (GenericContainer){current - file->definitions, count, 0, used.generic_parameters};
    for (int n = 0; n < count; n++) {
        file->generic_parameters[used.generic_parameters] = (GenericParameter){used.containers, text(n ? second : first), 0, 0, n};
        kind_of(VAR, (void *)(intptr_t)used.generic_parameters++);
    }
    used.containers++;
    return types_before;
}

static void field(const char *name, int type, int attributes) {
    Type own = type_data[type];
    own.attrs = attributes | 6;
    if (!own.type) own = (Type){(void *)(intptr_t)type, own.attrs, CLASS}; /* of a class that comes later */
    if (!current->field_count++) current->fieldStart = used.fields;
    offset_data[used.fields] = attributes == PER_THREAD ? -1 : 0;
    file->fields[used.fields] = (FieldDefinition){text(name), add_type(own), 0x4000001 + used.fields};
    used.fields++;
}

/* From version 29 an int is stored with its sign in the lowest bit, in one, two or four bytes. */
static void constant(const char *name, int type, int stored_as, int32_t value) {
    uint8_t *data = file->default_data + used.default_data;
    uint32_t packed = value < 0 ? (uint32_t)(-value - 1) << 1 | 1 : (uint32_t)value << 1;
    int size = type_data[stored_as].type == U1 ? 1 : 4;
    memcpy(data, &value, size);
    if (VERSION >= 29 && type_data[stored_as].type == I4) {
        size = packed < 0x80 ? 1 : packed < 0x4000 ? 2 : 4;
        for (int n = 0; n < size; n++) data[n] = packed >> 8 * (size - 1 - n);
        data[0] |= size == 2 ? 0x80 : size == 4 ? 0xC0 : 0;
    }
    file->defaults[used.defaults++] = (FieldDefaultValue){used.fields, stored_as, used.default_data};
    used.default_data += size;
    field(name, type, LITERAL);
}

static int method(const char *name, void *code, int parameter) {
    CodeGenModule *module = modules + used.images - 1;
    if (!current->method_count++) current->methodStart = used.methods;
    module->methodPointers[module->methodPointerCount++] = (Code)code;
    file->methods[used.methods] = (MethodDefinition){.nameIndex = text(name), .declaringType = current - file->definitions,
        .parameterStart = parameter == NONE ? NONE : used.parameters, .genericContainerIndex = NONE,
        .token = 0x6000000 + module->methodPointerCount, .slot = 0xFFFF, .parameterCount = parameter != NONE};
    if (parameter != NONE) file->parameters[used.parameters++] = (ParameterDefinition){text("value"), 0x8000001, parameter};
    return used.methods++;
}

static void generic_method(int n, int definition, int class_type, void *code) {
    method_specs[n] = (MethodSpec){definition, (GenericClass *)type_data[class_type].data - generic_class_data, NONE};
    generic_method_table[n] = (GenericMethodFunctions){n, GENERIC_METHODS - 1 - n};
    generic_method_pointers[GENERIC_METHODS - 1 - n] = (Code)code;
}

static int definition_of(const Type *type) {
    if (type->type != GENERICINST)
        return (uintptr_t)type->data < CLASSES ? (intptr_t)type->data : (TypeDefinition *)type->data - file->definitions;
#if VERSION == 24
    return ((GenericClass *)type->data)->typeDefinitionIndex;
#else
    return definition_of(((GenericClass *)type->data)->type);
#endif
}

static const GenericInst *arguments_of(const Type *type) {
    return type->type == GENERICINST ? ((GenericClass *)type->data)->class_inst : NULL;
}

static int is_same(const Type *a, const Type *b) {
    if (a->type != b->type) return 0;
    if (a->type == SZARRAY) return is_same(a->data, b->data);
    if (a->type == VAR || a->type == ARRAY_ || a->type == PTR) return a->data == b->data;
    for (unsigned n = 0; a->type == GENERICINST && definition_of(a) == definition_of(b) && n < arguments_of(a)->type_argc; n++)
        if (!is_same(arguments_of(a)->type_argv[n], arguments_of(b)->type_argv[n])) return 0;
    return definition_of(a) == definition_of(b);
}

/* The type with arguments in place of its parameters. What no table has is made on the heap. */
static const Type *inflate(const Type *type, const GenericInst *inst) {
    if (!inst) return type;
    Type *made = malloc(sizeof *made);
    *made = *type;
    if (type->type == VAR) {
        uintptr_t data = (uintptr_t)type->data;
        *made = *inst->type_argv[(data < 16 ? file->generic_parameters + data : (GenericParameter *)data)->num];
        made->attrs = type->attrs;
    } else if (type->type == SZARRAY) {
        made->data = (void *)inflate(type->data, inst);
    } else if (type->type == GENERICINST) {
        GenericInst *own = malloc(sizeof *own);
        *own = (GenericInst){arguments_of(type)->type_argc, calloc(2, sizeof(Type *))};
        for (unsigned n = 0; n < own->type_argc; n++) own->type_argv[n] = inflate(arguments_of(type)->type_argv[n], inst);
        made->data = malloc(sizeof(GenericClass));
        *(GenericClass *)made->data = generic_of(definition_of(type), own);
        for (int n = 0; n < used.generics; n++)
            if (is_same(made, &(Type){generic_class_data + n, 0, GENERICINST})) made->data = generic_class_data + n;
    }
    return made;
}

typedef struct { int size, alignment, end, static_size; } Extent;
static Extent lay_out(const Type *type, int32_t *offsets);
static int rounded(int size, int alignment) { return (size + alignment - 1) / alignment * alignment; }

static Extent extent_in_a_field(const Type *type) {
    static const int number_sizes[] = {[BOOLEAN_] = 1, 2, 1, 1, 2, 2, 4, 4, 8, 8, 4, 8};
    if (type->type <= R8) return (Extent){number_sizes[type->type], number_sizes[type->type]};
    if ((type->type != VALUETYPE && type->type != GENERICINST) || !(file->definitions[definition_of(type)].bitfield & IS_VALUE))
        return (Extent){sizeof(void *), sizeof(void *)};
    Extent extent = lay_out(type, NULL);
    extent.size -= sizeof(Object);
    return extent;
}

/* The offsets of a struct's fields count the header that it has when it is boxed. */
static Extent lay_out(const Type *type, int32_t *offsets) {
    const TypeDefinition *definition = file->definitions + definition_of(type);
    Extent all = {0, 1, sizeof(Object)};
    if (definition->parentIndex != NONE && !(definition->bitfield & IS_VALUE))
        all.end = lay_out(inflate(types[definition->parentIndex], arguments_of(type)), NULL).end, all.alignment = sizeof(void *);
    for (int n = 0; n < definition->field_count; n++) {
        const Type *own = inflate(types[file->fields[definition->fieldStart + n].typeIndex], arguments_of(type));
        if ((own->attrs & LITERAL) == LITERAL || offset_data[definition->fieldStart + n] == -1) continue;
        if (own->attrs & STATIC && !offsets) continue;
        Extent extent = extent_in_a_field(own);
        int *end = own->attrs & STATIC ? &all.static_size : &all.end;
        *end = rounded(*end, extent.alignment);
        if (offsets) offsets[n] = *end;
        *end += extent.size;
        if (end == &all.end && extent.alignment > all.alignment) all.alignment = extent.alignment;
    }
    all.size = rounded(all.end, all.alignment);
    return all;
}

#define SECTION(name, count) (Section){offsetof(File, name), (count) * sizeof *file->name}

static void finish_converting(const char *path) {
    for (int n = 0; n < TYPES; n++) types[n] = type_data + (n < used.types ? n : 0);
    for (int n = 0; n < GENERICS; n++) {
        generic_classes[n] = generic_class_data + (n < used.generics ? n : 0);
        insts[n] = inst_data + (n < used.generics ? n : 0);
    }
    for (int n = 0; n < CLASSES; n++) {
        const TypeDefinition *definition = file->definitions + n;
        sizes[n] = size_data + n;
        if (definition->field_count) field_offsets[n] = offset_data + definition->fieldStart;
        if (definition->genericContainerIndex != NONE) continue;
        Extent extent = lay_out(types[n], field_offsets[n]);
        size_data[n] = (Sizes){extent.size, -1, extent.static_size};
    }
    file->header = (Header){0xFAB11BAF, VERSION, .stringLiterals = SECTION(literals, 0),
        .stringLiteralData = SECTION(literals, sizeof file->literals), .strings = SECTION(strings, used.strings),
        .methods = SECTION(methods, used.methods), .fieldDefaultValues = SECTION(defaults, used.defaults),
        .defaultValueData = SECTION(default_data, used.default_data), .parameters = SECTION(parameters, used.parameters),
        .fields = SECTION(fields, used.fields), .genericParameters = SECTION(generic_parameters, used.generic_parameters),
        .genericContainers = SECTION(containers, used.containers), .typeDefinitions = SECTION(definitions, CLASSES),
        .images = SECTION(images, IMAGES)};
    FILE *out = fopen(path, "wb");
    fwrite(file, sizeof *file, 1, out);
    fclose(out);
}

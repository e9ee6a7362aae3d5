/* libil2cpp: it maps the metadata, makes a class when that is first wanted, and lays it out later still. */
static struct { Image *corlib; void *corlib_gen[VERSION >= 29]; Class *object_class, *byte_class, *void_class, *boolean_class, *int32_class, *string_class; } defaults;
static const MetadataRegistration *volatile s_MetadataRegistration;
static const CodeRegistration *volatile s_CodeRegistration;
static const Header *volatile s_GlobalMetadataHeader;
static Class **s_TypeInfoTable, **s_TypeInfoDefinitionTable, **made_classes;
static Image *s_ImagesTable;
static int made_count;

static Class *class_of(const Type *type);

static Class *new_class(const Type *type) {
    Class *klass = calloc(1, sizeof *klass);
    klass->klass = klass->element_class = klass->castClass = klass;
    klass->byval_arg = klass->this_arg = *type;
    klass->byval_arg.attrs = 0;
    klass->this_arg.byref = 1;
    return klass;
}

static Class *new_array_class(const Type *type) {
    Class *klass = made_classes[made_count++] = new_class(type);
    const Type *element = type->type == SZARRAY ? type->data : ((ArrayType *)type->data)->etype;
    klass->element_class = klass->castClass = class_of(element);
    klass->rank = type->type == SZARRAY ? 1 : ((ArrayType *)type->data)->rank;
    klass->name = strcat(strcpy(malloc(99), klass->element_class->name), klass->rank == 1 ? "[]" : "[,]");
    klass->namespaze = klass->element_class->namespaze;
    klass->image = klass->element_class->image;
    klass->parent = class_of(types[ARRAY]);
    klass->instance_size = sizeof(Array);
    klass->element_size = extent_in_a_field(element).size;
    klass->initialized = klass->size_inited = 1;
    return klass;
}

static Class *class_of(const Type *type) {
    int is_array = type->type == SZARRAY || type->type == ARRAY_;
    for (int n = 0; (is_array || type->type == GENERICINST) && n < made_count; n++)
        if (is_same(type, &made_classes[n]->byval_arg)) return made_classes[n];
    if (is_array) return new_array_class(type);
    int index = definition_of(type);
    if (type->type != GENERICINST && s_TypeInfoDefinitionTable[index]) return s_TypeInfoDefinitionTable[index];
    const TypeDefinition *definition = file->definitions + index;
    Class *klass = new_class(type);
    if (type->type == GENERICINST) {
        klass->generic_class = type->data;
        made_classes[made_count++] = klass->generic_class->cached_class = klass;
        class_of(types[index]);
    } else {
        s_TypeInfoTable[index] = s_TypeInfoDefinitionTable[index] = klass;
        klass->typeDefinition = definition;
        klass->instance_size = sizes[index]->instance_size;
    }
    for (int n = 0; n < IMAGES; n++)
        if (index >= file->images[n].typeStart) klass->image = s_ImagesTable + n;
    klass->name = file->strings + definition->nameIndex;
    klass->namespaze = file->strings + definition->namespaceIndex;
    klass->token = definition->token;
    klass->flags = definition->flags;
    klass->field_count = definition->field_count;
    klass->cctor_finished = VERSION >= 29 && !(definition->bitfield & HAS_CCTOR);
    if (definition->parentIndex != NONE) klass->parent = class_of(inflate(types[definition->parentIndex], arguments_of(type)));
    if (definition->declaringTypeIndex != NONE) klass->declaringType = class_of(types[definition->declaringTypeIndex]);
    if (definition->bitfield & IS_ENUM) klass->element_class = klass->castClass = class_of(types[definition->elementTypeIndex]);
    return klass;
}

__attribute__((noipa)) static Class *initialise(Class *klass) {
    if (klass->initialized) return klass;
    if (klass->parent) initialise(klass->parent);
    const TypeDefinition *definition = file->definitions + definition_of(&klass->byval_arg);
    int32_t offsets[32] = {0};
    Extent extent = lay_out(&klass->byval_arg, offsets);
    FieldInfo *fields = klass->field_count ? calloc(klass->field_count, sizeof *fields) : NULL;
    for (int n = 0; n < klass->field_count; n++) {
        const FieldDefinition *own = file->fields + definition->fieldStart + n;
        fields[n] = (FieldInfo){file->strings + own->nameIndex, inflate(types[own->typeIndex], arguments_of(&klass->byval_arg)),
            klass, offset_data[definition->fieldStart + n] == -1 ? -1 : offsets[n], own->token};
    }
    klass->fields = fields;
    klass->instance_size = extent.size;
    klass->actualSize = extent.end;
    if ((klass->static_fields_size = extent.static_size)) klass->static_fields = gc_allocate(extent.static_size);
    klass->typeHierarchy = calloc(8, sizeof(Class *));
    for (Class *base = klass; base; base = base->parent) klass->typeHierarchyDepth++;
    Class **slot = klass->typeHierarchy + klass->typeHierarchyDepth;
    for (Class *base = klass; base; base = base->parent) *--slot = base;
    klass->initialized = klass->size_inited = 1;
    return klass;
}

static File *map_file(const char *path) {
#ifdef _WIN32
    HANDLE opened = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    return MapViewOfFile(CreateFileMappingA(opened, NULL, PAGE_READONLY, 0, 0, NULL), FILE_MAP_READ, 0, 0, 0);
#else
    return mmap(NULL, sizeof(File), PROT_READ, MAP_PRIVATE, fileno(fopen(path, "rb")), 0);
#endif
}

static void start_runtime(const char *path) {
    start_heap();
    s_MetadataRegistration = &metadata_registration;
    s_CodeRegistration = &code_registration;
    file = map_file(path);
    s_GlobalMetadataHeader = &file->header;
    s_TypeInfoTable = calloc(TYPES, sizeof(Class *));
    s_TypeInfoDefinitionTable = calloc(CLASSES, sizeof(Class *));
    s_ImagesTable = calloc(IMAGES, sizeof(Image));
    made_classes = calloc(200, sizeof(Class *));
    for (Type *type = type_data; VERSION >= 27 && type < type_data + used.types; type++) {
        if (type->type == CLASS || type->type == VALUETYPE) type->data = file->definitions + (intptr_t)type->data;
        if (type->type == VAR) type->data = file->generic_parameters + (intptr_t)type->data;
    }
    for (int n = 0; n < IMAGES; n++)
        s_ImagesTable[n] = (Image){.name = file->strings + file->images[n].nameIndex, .typeCount = file->images[n].typeCount,
            .codeGenModule = modules + n, .token = 1};
    defaults.corlib = s_ImagesTable;
    defaults.object_class = initialise(class_of(types[OBJECT]));
    defaults.byte_class = class_of(types[BYTE_]);
    defaults.boolean_class = class_of(types[BOOL_]);
    defaults.int32_class = class_of(types[INT_]);
    defaults.string_class = initialise(class_of(types[STRING]));
}

/* An export jumps to its function of `vm::`, and the linker folds those that have the same code. */
#define VM(type, name, parameter, value) __attribute__((noipa)) static type name(parameter) { return value; }
#define API(type, name, parameter, value) PUBLIC type il2cpp_##name(parameter) { return value; }
VM(const void *, first_word, const void *it, *(void *const *)it)
VM(const void *, second_word, const void *it, ((void *const *)it)[1])
VM(const char *, Class_GetName, Class *it, it->name)
VM(const char *, Class_GetNamespace, Class *it, it->namespaze)
VM(Class *, Class_GetParent, Class *it, it->parent)
VM(Class *, Class_GetElementClass, Class *it, it->element_class)
VM(const Type *, Class_GetType, Class *it, &it->byval_arg)
VM(int32_t, Class_GetInstanceSize, Class *it, it->instance_size)
VM(size_t, Class_GetNumFields, Class *it, it->field_count)
VM(size_t, Field_GetOffset, FieldInfo *it, it->offset)
VM(Class *, Field_GetParent, FieldInfo *it, it->parent)
VM(int, Type_GetType, const Type *it, it->type)
VM(Image *, Image_GetCorlib, void, defaults.corlib)
API(const Image *, get_corlib, void, Image_GetCorlib())
API(const char *, image_get_name, Image *it, first_word(it))
API(Class *, object_get_class, Object *it, (Class *)first_word(it))
API(const Image *, class_get_image, Class *it, first_word(it))
API(const char *, class_get_name, Class *it, Class_GetName(it))
API(const char *, class_get_namespace, Class *it, Class_GetNamespace(it))
API(Class *, class_get_parent, Class *it, Class_GetParent(it))
API(Class *, class_get_element_class, Class *it, Class_GetElementClass(it))
API(const Type *, class_get_type, Class *it, Class_GetType(it))
API(int32_t, class_instance_size, Class *it, Class_GetInstanceSize(it))
API(size_t, class_num_fields, Class *it, Class_GetNumFields(it))
API(int, class_get_rank, Class *it, it->rank)
API(uint32_t, class_get_type_token, Class *it, it->token)
API(void *, class_get_static_field_data, Class *it, it->static_fields)
API(Class *, class_from_type, const Type *it, class_of(it))
API(const char *, field_get_name, FieldInfo *it, first_word(it))
API(const Type *, field_get_type, FieldInfo *it, second_word(it))
API(Class *, field_get_parent, FieldInfo *it, Field_GetParent(it))
API(size_t, field_get_offset, FieldInfo *it, Field_GetOffset(it))
API(int, type_get_type, const Type *it, Type_GetType(it))
API(int, init, const char *path, (start_runtime(path), 1))

static void *new_object(int type) {
    Class *klass = initialise(class_of(types[type]));
    Object *object = gc_allocate(klass->instance_size);
    object->klass = klass;
    return object;
}

static Array *new_array(const Type *type, int length, const void *elements) {
    Class *klass = class_of(type);
    Array *array = gc_allocate(sizeof(Array) + length * klass->element_size);
    *array = (Array){{klass}, NULL, length};
    if (elements) memcpy(array->vector, elements, length * klass->element_size);
    return array;
}

static String *new_string(const char *latin1) {
    String *string = gc_allocate(sizeof(String) + 2 * strlen(latin1) + 2);
    for (string->object.klass = defaults.string_class; *latin1; latin1++) string->chars[string->length++] = (uint8_t)*latin1;
    return string;
}

static FieldInfo *field_named(Class *klass, const char *name) {
    for (int n = 0; n < initialise(klass)->field_count; n++)
        if (!strcmp(klass->fields[n].name, name)) return klass->fields + n;
    return field_named(klass->parent, name);
}

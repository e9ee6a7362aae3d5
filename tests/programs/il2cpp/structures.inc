/* IL2CPP's structures as its public headers describe them. VERSION is that of the metadata:
   24 is Unity 2019.4, 27 is 2020.2, 29 is 2021.2, and 31 is Unity 6. */
typedef struct Class Class;
typedef void (*Code)(void);

enum { VOID_ = 1, BOOLEAN_, CHAR_, I1, U1, I2, U2, I4, U4, I8, U8, R4, R8, STRING_, PTR, VALUETYPE = 0x11, CLASS, VAR,
       ARRAY_, GENERICINST, NATIVE_INT = 0x18, OBJECT_ = 0x1C, SZARRAY };
enum { STATIC = 0x10, LITERAL = 0x8050, PER_THREAD = 0x10010 /* its offset says so, and no attribute */ };
enum { IS_VALUE = 1, IS_ENUM = 2, HAS_CCTOR = 8 };

/* global-metadata.dat */
typedef struct { int32_t offset, size; } Section;
typedef struct {
    int32_t sanity, version;
    Section stringLiterals, stringLiteralData, strings, events, properties, methods, parameterDefaultValues,
        fieldDefaultValues, defaultValueData, fieldMarshaledSizes, parameters, fields, genericParameters,
        genericParameterConstraints, genericContainers, nestedTypes, interfaces, vtableMethods, interfaceOffsets,
        typeDefinitions, images, assemblies, others[VERSION == 24 ? 10 : 9];
} Header;

typedef struct {
    int32_t nameIndex, namespaceIndex, byvalTypeIndex;
#if VERSION == 24
    int32_t byrefTypeIndex;
#endif
    int32_t declaringTypeIndex, parentIndex, elementTypeIndex, genericContainerIndex;
    uint32_t flags;
    int32_t fieldStart, methodStart, eventStart, propertyStart, nestedTypesStart, interfacesStart, vtableStart,
        interfaceOffsetsStart;
    uint16_t method_count, property_count, field_count, event_count, nested_type_count, vtable_count, interfaces_count,
        interface_offsets_count;
    uint32_t bitfield, token;
} TypeDefinition;

typedef struct {
    int32_t nameIndex, declaringType, returnType;
#if VERSION >= 31
    uint32_t returnParameterToken;
#endif
    int32_t parameterStart, genericContainerIndex;
    uint32_t token;
    uint16_t flags, iflags, slot, parameterCount;
} MethodDefinition;

typedef struct { int32_t nameIndex, typeIndex; uint32_t token; } FieldDefinition;
typedef struct { int32_t fieldIndex, typeIndex, dataIndex; } FieldDefaultValue;
typedef struct { int32_t nameIndex; uint32_t token; int32_t typeIndex; } ParameterDefinition;
typedef struct { int32_t ownerIndex, type_argc, is_method, genericParameterStart; } GenericContainer;
typedef struct { int32_t ownerIndex, nameIndex; int16_t constraintsStart, constraintsCount; uint16_t num, flags; } GenericParameter;
typedef struct {
    int32_t nameIndex, assemblyIndex, typeStart, typeCount, exportedTypeStart, exportedTypeCount, entryPointIndex, token,
        customAttributeStart, customAttributeCount;
} ImageDefinition;

/* The tables in the library */
typedef struct {
    void *data; /* an index, which from version 27 becomes a pointer into the metadata as the runtime starts */
    unsigned attrs : 16, type : 8;
#if VERSION < 29
    unsigned num_mods : 6, byref : 1, pinned : 1;
#else
    unsigned num_mods : 5, byref : 1, pinned : 1, valuetype : 1;
#endif
} Type;

typedef struct { const Type *etype; uint8_t rank, numsizes, numlobounds; int *sizes, *lobounds; } ArrayType;
typedef struct { uint32_t type_argc; const Type **type_argv; } GenericInst;
typedef struct {
#if VERSION == 24
    int32_t typeDefinitionIndex;
#else
    const Type *type;
#endif
    const GenericInst *class_inst, *method_inst;
    Class *cached_class;
} GenericClass;

typedef struct { uint32_t instance_size; int32_t native_size; uint32_t static_fields_size, thread_static_fields_size; } Sizes;
typedef struct { int32_t methodDefinitionIndex, classIndexIndex, methodIndexIndex; } MethodSpec;
typedef struct {
    int32_t genericMethodIndex, methodIndex, invokerIndex;
#if VERSION != 27
    int32_t adjustorThunkIndex;
#endif
} GenericMethodFunctions;

typedef struct {
    int32_t genericClassesCount; GenericClass **genericClasses;
    int32_t genericInstsCount; GenericInst **genericInsts;
    int32_t genericMethodTableCount; GenericMethodFunctions *genericMethodTable;
    int32_t typesCount; Type **types;
    int32_t methodSpecsCount; MethodSpec *methodSpecs;
    int32_t fieldOffsetsCount; int32_t **fieldOffsets;
    int32_t typeDefinitionsSizesCount; Sizes **typeDefinitionsSizes;
    size_t metadataUsagesCount; void *metadataUsages;
} MetadataRegistration;

typedef struct { const char *moduleName; uint32_t methodPointerCount; Code *methodPointers; void *others[10]; } CodeGenModule;
typedef struct {
    uint32_t reversePInvokeWrapperCount; Code *reversePInvokeWrappers;
    uint32_t genericMethodPointersCount; Code *genericMethodPointers;
#if VERSION != 27
    Code *genericAdjustorThunks;
#endif
    uint32_t invokerPointersCount; Code *invokerPointers;
#if VERSION == 24
    int32_t customAttributeCount; Code *customAttributeGenerators;
#endif
    uint32_t unresolvedVirtualCallCount; Code *unresolvedVirtualCallPointers;
#if VERSION >= 31
    Code *unresolvedInstanceCallPointers, *unresolvedStaticCallPointers;
#endif
    uint32_t interopDataCount; void *interopData;
    uint32_t windowsRuntimeFactoryCount; void *windowsRuntimeFactoryTable;
    uint32_t codeGenModulesCount; CodeGenModule *const *codeGenModules;
} CodeRegistration;

/* What the runtime makes */
typedef struct {
    const char *name, *nameNoExt;
    void *assembly;
#if VERSION == 24
    int32_t typeStart, typeCount, exportedTypeStart, exportedTypeCount, customAttributeStart, customAttributeCount, entryPointIndex;
#else
    uint32_t typeCount, exportedTypeCount, customAttributeCount;
    void *metadataHandle;
#endif
    void *nameToClassHashTable;
    const CodeGenModule *codeGenModule;
    uint32_t token;
    uint8_t dynamic;
} Image;

typedef struct { const char *name; const Type *type; Class *parent; int32_t offset; uint32_t token; } FieldInfo;

struct Class {
    const Image *image;
    void *gc_desc;
#ifdef SHUFFLED /* as a protected game's might be */
    void *padding[3];
#endif
    const char *name, *namespaze;
    Type byval_arg, this_arg;
    Class *element_class, *castClass, *declaringType, *parent;
    GenericClass *generic_class;
    const TypeDefinition *typeDefinition;
    void *interopData;
    Class *klass;
    FieldInfo *fields;
    void *events, *properties, *methods, *nestedTypes, *implementedInterfaces, *interfaceOffsets;
    char *static_fields;
    void *rgctx_data;
    Class **typeHierarchy;
    void *unity_user_data;
#if VERSION >= 31
    void *initializationExceptionGCHandle;
#else
    uint32_t initializationExceptionGCHandle;
#endif
    uint32_t cctor_started, cctor_finished;
    __attribute__((aligned(8))) size_t cctor_thread;
#if VERSION == 24
    int32_t genericContainerIndex;
#else
    void *genericContainerHandle;
#endif
    uint32_t instance_size;
#if VERSION >= 31
    uint32_t stack_slot_size;
#endif
    uint32_t actualSize, element_size;
    int32_t native_size;
    uint32_t static_fields_size, thread_static_fields_size, thread_static_fields_offset, flags, token;
    uint16_t method_count, property_count, field_count, event_count, nested_type_count, vtable_count, interfaces_count,
        interface_offsets_count;
    uint8_t typeHierarchyDepth, genericRecursionDepth, rank, minimumAlignment, packingSize;
    uint8_t initialized : 1, size_inited : 1;
};

typedef struct { Class *klass; void *monitor; } Object;
typedef struct { Object object; int32_t length; uint16_t chars[]; } String;
typedef struct { uintptr_t length; int32_t lower_bound; } ArrayBounds;
typedef struct { Object object; ArrayBounds *bounds; uintptr_t max_length; __attribute__((aligned(8))) char vector[]; } Array;

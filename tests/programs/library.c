/* A library that tests load under many names. */
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

EXPORT int library_value = 4242;
EXPORT void *library_pointer;

EXPORT int library_function(int value) { return value + library_value; }

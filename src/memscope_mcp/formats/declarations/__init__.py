"""Turns C and C++ declarations into types.

`tokens` and `preprocessor` give the words. `parser` walks their outline, which is often C++ or a decompiler's dialect,
and has pycparser read the declarators and expressions. `builder` then makes types, placed by the rules in `layouts`
and held to the comments that `stated` reads. `foreign` works out how the program's own types are aligned.
"""

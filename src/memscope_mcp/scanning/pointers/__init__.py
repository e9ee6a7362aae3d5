"""Pointer paths: ways from a module to an address, which hold in the program's next run too."""

"""Assembles the Intel syntax that users write: `syntax` reads it, `encoding` encodes it, and `layout` places it.

The assembler in `arch/assembler` is for our own stubs, whose sizes must not depend on their place.
"""

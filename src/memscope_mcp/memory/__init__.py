"""Typed reads and writes, pointer chains and annotated dumps."""

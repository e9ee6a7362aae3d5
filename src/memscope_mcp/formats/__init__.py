"""Readers of executable images as they lie in memory: bytes in, records out."""

"""Scans for patterns, values and pointers. The subpackages bring in NumPy, so they are imported late."""

"""Calls of native functions, each on a new thread of the target."""

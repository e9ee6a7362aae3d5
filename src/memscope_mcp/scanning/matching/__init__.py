"""Finds patterns in a buffer of our own."""

"""Cheat Engine's tables (`.CT`), as a source of names and a copy of them."""

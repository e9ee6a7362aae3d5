"""The Lua runtime, the declaration of its functions, and saved scripts."""

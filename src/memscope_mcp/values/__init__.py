"""The one table of value types, and the conversion between their bytes and JSON values."""

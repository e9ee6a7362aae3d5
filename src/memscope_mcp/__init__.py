"""An MCP server through which an AI assistant inspects a running x64 program."""

__version__ = "1.0.0"

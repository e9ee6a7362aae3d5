"""An MCP server through which an AI assistant inspects a running program or a dump."""

__version__ = "2.0.0"

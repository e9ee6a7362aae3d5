"""The MCP server: thin tools over the operations, and the stdio transport."""

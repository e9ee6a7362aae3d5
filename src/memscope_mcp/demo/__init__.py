"""A tour of the server, through a real MCP client, on a child process of its own."""

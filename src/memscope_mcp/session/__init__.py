"""The server's one attachment, and the leases through which everything reaches it."""

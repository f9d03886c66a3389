"""torch's TCPStore: its wire protocol, a client that honours timeouts, a built-in server, and torch's own."""

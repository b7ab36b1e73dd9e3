"""A procedure for each kind of analysis. It declares its requests, asks them, and returns a typed result."""

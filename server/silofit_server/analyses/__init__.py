"""What a session can be asked to do. Each analysis declares its requests, runs, and returns a typed result."""

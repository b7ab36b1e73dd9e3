"""A site as a process: its settings, and its end of the gRPC runtime."""

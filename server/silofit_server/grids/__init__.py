"""Flower Grids for the `grpc` and `inline` runtimes. The `superlink` runtime uses Flower's own."""

"""Local training: one schedule, and three backends that take the same steps on the same batches."""

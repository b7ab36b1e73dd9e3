"""What a run leaves: the model file, and the figures that are worked out from it."""

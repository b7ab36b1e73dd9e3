"""Using a finished model on one machine."""

"""A server that stays up, and runs the studies that analysts submit."""

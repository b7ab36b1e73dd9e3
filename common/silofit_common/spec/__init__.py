"""What to run. The flat options that users write are parsed here, once, into typed analyses."""

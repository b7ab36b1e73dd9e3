"""What may be done to a process that is our own command, and not a user's program."""

import atexit
import gc

is_command = False


def begin_command() -> None:
    """Most of a short command is imports. Searching their objects for cycles, again and again, finds nothing."""
    global is_command
    is_command = True
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)

"""Running a whole federation on this machine, on any of the three runtimes."""

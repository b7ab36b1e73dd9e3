"""Running a study: one analysis after another on the same sites, each with its own folder."""

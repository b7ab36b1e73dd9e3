"""Running a study: its approval and screening, and then its analyses on the same sites, each with its own folder."""

"""Reading a site's table as people really save it. docs/data.md has the rules."""

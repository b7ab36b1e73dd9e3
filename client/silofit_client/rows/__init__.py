"""From a table to the rows that a job uses, and from those to blocks of its design."""

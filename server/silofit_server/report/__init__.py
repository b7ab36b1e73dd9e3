"""report.html, and the wording and figures that it shares with the terminal."""

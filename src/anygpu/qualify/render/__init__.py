"""Shows a report, in the terminal or as a page."""

"""Reports: what they hold, and how they are stored, merged and summarised."""

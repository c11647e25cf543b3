"""Flash attention: the scores never reach memory."""

"""Writing elements at computed indices."""

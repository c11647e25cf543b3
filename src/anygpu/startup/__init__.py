"""The folder that goes on PYTHONPATH. Whatever is put here can hide a program's own modules."""

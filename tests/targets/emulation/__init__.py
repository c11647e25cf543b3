"""Runs the Metal and CUDA that Slang writes on this machine's processor, as C++."""

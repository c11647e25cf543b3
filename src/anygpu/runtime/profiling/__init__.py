"""Times dispatches, for the profiler and the tuner."""

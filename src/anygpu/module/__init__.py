"""A compiled model as data, which the compiler makes, the runtime runs and the cache keeps."""

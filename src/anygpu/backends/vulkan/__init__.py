"""The tuned backend, which calls Vulkan 1.2 directly."""

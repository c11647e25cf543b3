"""Finds the devices and providers, and runs, times and checks the model on each."""

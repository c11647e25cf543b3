"""Whole models, checked against ONNX Runtime's CPU provider.

Those marked `slow` take over a minute on a software driver, and are left out unless asked for.
This runs them all:

    python scripts/test.py tests/models -m "slow or not slow"
"""

"""Kernel choice, and the custom calls that carry it."""

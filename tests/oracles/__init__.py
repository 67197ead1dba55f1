"""Slow, obvious references. Nothing in this folder imports the library."""

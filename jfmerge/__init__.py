"""Scaling and merging of X-ray rotation data."""

__version__ = "0.1.0"

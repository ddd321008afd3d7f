"""Molecular replacement: from merged intensities and rigid models to their places."""

"""A job from end to end: its settings, the ingest, the reduction and the files that it leaves."""

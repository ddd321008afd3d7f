"""A job and its results as people see them."""

"""The crystal's cell and symmetry, and what they say of each Miller index."""

"""A regular package, or one named `tests` that a library installs would hide it."""

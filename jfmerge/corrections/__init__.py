"""The joint fit of smooth corrections to fulls, with the group means eliminated."""

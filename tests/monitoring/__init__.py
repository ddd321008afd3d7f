"""A package, so that its tests share one cluster, which closes after the last of them."""

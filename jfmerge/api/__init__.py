"""The functions that users call. They choose between this process and a cluster."""

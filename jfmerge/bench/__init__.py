"""Measurements that a site can repeat on its own hardware: speed and quality."""

"""Handing out a device's memory to steps, so that they wait or are refused instead of failing."""

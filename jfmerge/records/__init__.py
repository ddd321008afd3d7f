"""Plain records that every layer shares. Nothing here reads a file or uses a device."""

"""Files on disk: moving large arrays, syncing, locks, permissions and numbered names."""

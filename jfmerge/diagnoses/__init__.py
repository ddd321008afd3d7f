"""What merged intensities say about the crystal."""

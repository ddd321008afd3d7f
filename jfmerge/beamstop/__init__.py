"""The shadow of the beam stop and its arm, found in a projection of the frames."""

"""The static shapes that every step is padded to."""

"""Settings, device profiles, the readers of their files, and the errors for bad input."""

"""Turns vLLM's configuration, requests and steps into the engine's, and results back."""

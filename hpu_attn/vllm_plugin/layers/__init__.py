"""What replaces or adapts the layers of vLLM's models."""

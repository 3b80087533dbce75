"""The `hpu-attn` command."""

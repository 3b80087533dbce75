"""The paged KV cache: its layout, writes and block moves."""

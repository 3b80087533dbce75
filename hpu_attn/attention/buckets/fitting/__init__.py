"""Buckets fitted to a server's traffic, which is recorded or described."""

"""Paged attention: its cache, its kernels, the plans that steer them, and their buckets."""

"""Runs a model's vision tower, which turns an image into embeddings."""

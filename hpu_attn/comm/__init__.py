"""Collectives that graphs can hold."""

"""Reads shell text without running it.

A message gives a line's number and never its text, which may hold a secret.
"""

"""Runs programs from graphs, and compiles them all before serving starts."""

"""Reads a recipe, the variables and flags that start a server, and says what carries over."""

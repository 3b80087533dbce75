"""Counts what a program would cost on a Gaudi, with no card."""

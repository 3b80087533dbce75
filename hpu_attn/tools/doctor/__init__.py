"""Describes an installation, and checks it on its device."""

"""Runs the deployments that owners of Gaudi cards have published."""

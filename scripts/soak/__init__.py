"""Soak a real server with mixed requests, cancellations and preemption, on tiny random models."""

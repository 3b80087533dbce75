"""The kernels: each serves one part of a plan."""

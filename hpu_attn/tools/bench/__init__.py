"""Benchmarks. Each checks its rivals, times them in turns, and reports ratios from one run."""

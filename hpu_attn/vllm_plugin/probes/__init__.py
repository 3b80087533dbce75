"""What the benchmarks measure through vLLM."""

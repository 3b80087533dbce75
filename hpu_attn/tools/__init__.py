"""What runs beside serving: benchmarks, the self-check and the sizing of a deployment."""

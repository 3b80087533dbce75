"""Gated DeltaNet and Mamba-2 over a cache of states, each as a decode and as a chunked scan."""

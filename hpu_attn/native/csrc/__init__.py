"""The fused CPU kernel: C++ sources, and the libraries that `setup.py` builds from them."""

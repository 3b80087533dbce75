"""The attention kernels. `kernel.Kernel` is the one way to run them."""

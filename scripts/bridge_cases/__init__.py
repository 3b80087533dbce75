"""The cases of check_bridge.py. They import torch, so the runtime's mode must be set first."""

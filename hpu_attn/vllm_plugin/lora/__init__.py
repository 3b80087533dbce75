"""LoRA: the files of an adapter, the layers that it changes, and which adapters are loaded."""

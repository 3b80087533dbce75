"""vLLM's vision towers as programs of static shapes.

The linear layers, norms and projectors are vLLM's modules. What joins them is ours, since vLLM's
own forward passes take their shapes from each image's sides. A family has a `Layout`, which runs on
the host, and a function that gives its `Parts`.
"""

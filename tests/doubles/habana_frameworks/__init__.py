"""A strict double of Habana's runtime. Put tests/doubles on a subprocess's PYTHONPATH to use it.

It has no tensors of its own: those of the CPU stand for the card's. Importing
`habana_frameworks.torch` changes torch for the whole process, as the real one does.

The machine is described by HABANA_DOUBLE_GENERATION (1, 2 or 3; default 2), HABANA_DOUBLE_CARDS
(default 8), HABANA_DOUBLE_BUSY (module ids that other processes hold) and HABANA_DOUBLE_MIB.
"""

"""Host logic in NumPy: what a step reads, in which shape, and where blocks lie."""

"""The layers' operators: each has a portable form, and the runtime's own on a Gaudi."""

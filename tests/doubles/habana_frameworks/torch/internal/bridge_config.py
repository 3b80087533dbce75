"""The runtime's flags. The bridge generates a getter and a setter for each."""

_flags = {"PT_COMPILE_ONLY_MODE": False}


def get_pt_compile_only_mode():
    """While it is on, graphs are compiled and not run."""
    return _flags["PT_COMPILE_ONLY_MODE"]


def set_pt_compile_only_mode(value):
    _flags["PT_COMPILE_ONLY_MODE"] = value

"""Importing this makes SIGPIPE end the process, unless the thread that gets it has it blocked.

Python ignores the signal, but the real runtime installs a handler after which no call succeeds.
"""

import ctypes
import signal

# Unlike signal.signal, this works in any thread.
ctypes.CDLL(None).signal(int(signal.SIGPIPE), ctypes.c_void_p(int(signal.SIG_DFL)))

"""Methods that --worker-extension-cls adds to a worker, and that /collective_rpc calls."""

import time


class FaultyWorker:
    def compute(self, seconds):
        """The engine ends no step meanwhile, as during a compilation."""
        deadline = time.monotonic() + float(seconds)
        while time.monotonic() < deadline:
            pass

    def return_what_cannot_be_sent(self):
        return object()

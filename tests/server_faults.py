"""Faults that a real server takes in by its own flags."""

import time


class FaultyWorker:
    """For --worker-extension-cls. /collective_rpc calls these methods."""

    def compute(self, seconds):
        """The engine ends no step meanwhile, as during a compilation."""
        deadline = time.monotonic() + float(seconds)
        while time.monotonic() < deadline:
            pass

    def return_what_cannot_be_sent(self):
        return object()


async def break_output_handling(request, call_next):
    """For --middleware. After a call of /break, the front end fails on the engine's next output."""
    if request.url.path == "/break":
        request.app.state.engine_client.output_processor.process_outputs = None
    return await call_next(request)

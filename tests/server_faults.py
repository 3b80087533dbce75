"""Faults that a real server takes in by its own flags."""

import signal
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

    def fail_in(self, call, rank):
        """From now on that rank raises in this call of its runner.

        The others never return from it. So do cards that wait in a collective, whereas gloo raises.
        """

        def fail(*arguments):
            if self.rank == int(rank):
                raise RuntimeError("The planted fault")
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(3600)

        setattr(self.runner, call, fail)


async def break_output_handling(request, call_next):
    """For --middleware. After a call of /break, the front end fails on the engine's next output."""
    if request.url.path == "/break":
        request.app.state.engine_client.output_processor.process_outputs = None
    return await call_next(request)

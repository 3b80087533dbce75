"""Our changes to vLLM's HTTP server: whom it answers, its health, and how it ends."""

SECONDS_FOR_LAST_ANSWERS = 5  # after a drain, for clients to read their errors


class EngineDiedError(RuntimeError):
    """The server has stopped because its engine did. Under `vllm serve` this gives the status 1."""

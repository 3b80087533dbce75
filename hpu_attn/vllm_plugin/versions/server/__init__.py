"""Our changes to vLLM's HTTP server: whom it answers, its health, and how it ends."""


class EngineDiedError(RuntimeError):
    """The server has stopped because its engine did. Under `vllm serve` this gives the status 1."""

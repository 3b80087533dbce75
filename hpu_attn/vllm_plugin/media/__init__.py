"""How a request's images reach the processor: fetched, decoded and named. It imports no vLLM."""

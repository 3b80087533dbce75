"""What runs a step of the model. It imports no vLLM."""

"""Speculation: a drafter proposes tokens, and the model checks them in its next step."""

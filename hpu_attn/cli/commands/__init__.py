"""One module per command, with `add_arguments` and `run`. Slow imports wait until `run`."""

"""Cache groups. `base` says what a kind of group has to do, and each other file is one kind."""

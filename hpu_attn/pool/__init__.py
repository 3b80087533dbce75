"""The KV pool: blocks in a store that servers share and that outlives them."""

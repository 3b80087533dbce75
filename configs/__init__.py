"""The shipped device profiles, installed as `hpu_attn.configs`."""

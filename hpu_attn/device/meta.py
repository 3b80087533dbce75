"""Torch's `meta` device: shapes without data, on which any host sync raises."""

from hpu_attn.device.base import Device, Memory
from hpu_attn.device.graphs import Program


class MetaDevice(Device):
    dist_backend = "fake"

    def profile_name(self) -> str:
        return "cpu"

    def capture(self, program: Program) -> Program:
        return program

    def memory(self) -> Memory:
        return Memory(0, 0)

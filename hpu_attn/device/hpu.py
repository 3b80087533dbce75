"""An Intel Gaudi."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import torch
from torch import Tensor

from hpu_attn.device import habana
from hpu_attn.device.base import Device, Memory
from hpu_attn.device.graphs import Program
from hpu_attn.device.hpu_compiler import Compiler, move_rows
from hpu_attn.errors import InputError

_PROFILES = {"synDeviceGaudi": "gaudi1", "synDeviceGaudi2": "gaudi2", "synDeviceGaudi3": "gaudi3"}


class HpuDevice(Device):
    """Making one and asking for its profile take no card."""

    dist_backend = "hccl"  # Loading the runtime registers it.
    graphs_by_default = True

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._runtime = habana.load()
        self._hpu = self._runtime.hpu
        self.hpu_ops = torch.ops.hpu
        self._compiler = Compiler()
        self.lazy: bool = self._runtime.utils.internal.is_lazy()
        self.graph_backend = "HPUGraph" if self.lazy else "torch.compile"
        # A compiled recipe takes its memory whether or not we keep a graph for it.
        self.graphs_hold_memory = self.lazy
        self.compile_regions = None if self.lazy else self._compiler.compile_regions

    def profile_name(self) -> str:
        experimental = self._runtime.utils.experimental
        found = experimental._get_device_type()
        for member, profile in _PROFILES.items():
            if found == getattr(experimental.synDeviceType, member, None):
                return profile
        if not self._hpu.is_available():
            raise InputError(
                "Habana's runtime finds no Gaudi. Check that hl-smi lists one, and that a "
                "container has it mounted."
            )
        raise InputError(
            f"This Gaudi (device type {found}) has no profile. Name one in HPU_ATTN_PROFILE."
        )

    def select(self, local_rank: int) -> None:
        """Rank i takes the i-th of HABANA_VISIBLE_MODULES; without that list, any free card."""
        listed = os.environ.get("HABANA_VISIBLE_MODULES")
        if listed is not None:
            modules = [module.strip() for module in listed.split(",")]
            if not all(map(str.isdecimal, modules)) or local_rank >= len(modules):
                raise InputError(
                    f"HABANA_VISIBLE_MODULES={listed!r} names no card for rank {local_rank}. "
                    "List one module id for each rank, as in 0,1."
                )
        try:
            if listed is not None:
                self._hpu.set_device(local_rank)
            self._hpu.init()
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"Rank {local_rank} cannot take a Gaudi: {str(error).rstrip('.')}. A card serves "
                "one process at a time; see hl-smi, and list free ones in HABANA_VISIBLE_MODULES."
            ) from error

    def capture(self, program: Program) -> Program:
        if not self.lazy:
            return self._compiler.capture(program)
        graph = self._hpu.HPUGraph()
        with self._hpu.graph(graph):
            program()
        return graph.replay

    def end_step(self) -> None:
        if self.lazy:
            self._runtime.core.mark_step()

    def synchronize(self) -> None:
        self.end_step()
        self._hpu.synchronize()

    def memory(self) -> Memory:
        return Memory(*self._hpu.mem_get_info())

    def peak_memory(self, program: Program) -> int:
        self.synchronize()
        self._hpu.reset_peak_memory_stats()
        before = self._hpu.memory_allocated()
        program()
        self.synchronize()
        return max(0, self._hpu.max_memory_allocated() - before)

    def compilations(self) -> int:
        """Traces by torch.compile, and recipes built for graphs or for single operators."""
        return self._compiler.count + self._metric("graph_compilation")["TotalNumber"]

    def host_fallbacks(self) -> dict[str, int]:
        return dict(self._metric("cpu_fallback")["FallbackOps"])

    def float32_product(self, left: Tensor, right: Tensor) -> Tensor:
        # The matrix engine writes the dtype of `out`. torch.compile may rewrite that as a bfloat16
        # product and a cast, so `doctor` tries it.
        result = left.new_empty((*left.shape[:-1], right.shape[-1]), dtype=torch.float32)
        return torch.matmul(left, right, out=result)

    @contextmanager
    def compiling_only(self) -> Iterator[None]:
        flags = import_module("habana_frameworks.torch.internal.bridge_config")
        self.synchronize()  # Work that is still queued has to run.
        # The runtime's own context manager would leave the mode on after an error.
        before = flags.get_pt_compile_only_mode()
        flags.set_pt_compile_only_mode(True)
        try:
            yield
            self.synchronize()
        finally:
            flags.set_pt_compile_only_mode(before)

    def move_rows(self, stored: Tensor, targets: Tensor, sources: Tensor) -> None:
        move_rows(stored, targets, sources)

    def _metric(self, name: str) -> dict:
        return dict(self._hpu.metrics.metric_global(name).stats())

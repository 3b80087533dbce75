"""The hccl backend, carried by gloo.

Lazy mode has a group of its own. Of what the bridge's ProcessGroupLazyHCCL has, it offers the calls
that are known to run on cards: plain ones, in place, straight after a `mark_step`.
"""

import torch
import torch.distributed as dist

from habana_frameworks import machine
from habana_frameworks.torch.distributed.launches import Launches

_carriers = []  # the gloo group of each lazy group

# As in the bridge, a lazy collective is an operator, which a graph can record.
_library = torch.library.Library("hccl", "DEF")
_functional = torch.library.Library("_c10d_functional", "IMPL")


def _operator(schema):
    def define(kernel):
        _library.impl(_library.define(schema), kernel, "CPU")

    return define


@_operator("allreduce_(Tensor(a!) tensor, int comm_id) -> Tensor(a!)")
def _(tensor, comm_id):
    _carriers[comm_id].allreduce([tensor]).wait()
    return tensor


@_operator("allgather_out(Tensor input, int comm_id, Tensor(a!) output) -> Tensor(a!)")
def _(input, comm_id, output):
    _carriers[comm_id].allgather([list(output.chunk(_carriers[comm_id].size()))], [input]).wait()
    return output


@_operator("send_(Tensor(a!) tensor, int dst_rank, int tag, int comm_id) -> Tensor(a!)")
def _(tensor, dst_rank, tag, comm_id):
    _carriers[comm_id].send([tensor], dst_rank, tag).wait()
    return tensor


@_operator("recv_(Tensor(a!) tensor, int src_rank, int tag, int comm_id) -> Tensor(a!)")
def _(tensor, src_rank, tag, comm_id):
    _carriers[comm_id].recv([tensor], src_rank, tag).wait()
    return tensor


class _Queued(dist.Work):
    def wait(self, timeout=None):
        return True


class LazyGroup(dist.ProcessGroup):
    group_name = None  # The base class keeps it in a C++ backend, which this group lacks.

    def __init__(self, carrier):
        super().__init__(carrier.rank(), carrier.size())
        self._id = len(_carriers)
        _carriers.append(carrier)
        self._mark_steps = machine.calls["mark_step"]

    def getBackendName(self):
        return "hccl"

    def _set_group_name(self, name):
        self.group_name = name

    def allreduce(self, tensors, options):
        if options.reduceOp != dist.ReduceOp.SUM:
            raise NotImplementedError("The double's lazy group only sums.")
        self._admit("allreduce", tensors)
        torch.ops.hccl.allreduce_(tensors[0], self._id)
        return _Queued()

    def _allgather_base(self, output, input, options):
        self._admit("allgather", [input, output])
        torch.ops.hccl.allgather_out(input, self._id, output)
        return _Queued()

    all_gather_single = _allgather_base  # its name from torch 2.13 on

    def send(self, tensors, dst_rank, tag):
        self._admit("send", tensors)
        torch.ops.hccl.send_(tensors[0], dst_rank, tag, self._id)
        return _Queued()

    def recv(self, tensors, src_rank, tag):
        self._admit("recv", tensors)
        torch.ops.hccl.recv_(tensors[0], src_rank, tag, self._id)
        return _Queued()

    def _admit(self, name, tensors):
        if machine.capturing and not machine.lazy_collectives:
            raise RuntimeError("A collective in a graph needs PT_HPU_ENABLE_LAZY_COLLECTIVES.")
        if self._mark_steps == machine.calls["mark_step"]:
            raise RuntimeError(f"{name} needs a mark_step before it.")
        self._mark_steps = machine.calls["mark_step"]
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise RuntimeError(f"{name} takes only contiguous tensors.")
        if Launches.active:
            Launches.active.collective(name, tensors)


def _refuse_functional(*args):
    """The all-gather needs `allgather_into_tensor_coalesced`, which the bridge's group lacks."""
    raise RuntimeError("Lazy mode is not known to run functional collectives.")


def _create(store, rank, size, timeout):
    carrier = dist.ProcessGroupGloo(store, rank, size, timeout)
    return LazyGroup(carrier) if machine.lazy else carrier


dist.Backend.register_backend("hccl", _create, devices=["cpu"])
if machine.lazy:
    for _name in ("all_reduce", "all_reduce_", "all_gather_into_tensor", "reduce_scatter_tensor"):
        _functional.impl(_name, _refuse_functional, "CPU")

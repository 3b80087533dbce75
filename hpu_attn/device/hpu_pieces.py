"""Splits a traced graph into the pieces that hpu_backend compiles.

A piece ends at each cut, which the host runs. It also ends where the back end would not write rows
in place, which it does only for a tensor that the graph has not touched before. Any other write
copies the whole tensor, and release 1.19 then loses a second write. Layers of different windows
share a cache, so a graph that holds several of them writes it several times.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.passes.split_module import split_module

from hpu_attn.device.cuts import reach_cut

Compiler = Callable[[GraphModule, list[Tensor]], Callable[..., Any]]


def compile_in_pieces(
    module: GraphModule, inputs: list[Tensor], compiler: Compiler
) -> Callable[..., Any]:
    """Takes and gives what a back end of torch.compile does. Most graphs are one piece."""
    numbers = _piece_numbers(module)
    if not any(numbers.values()):
        return compiler(module, inputs)
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    fake_mode = detect_fake_mode(inputs)
    assert fake_mode is not None
    fakes = [fake_mode.from_tensor(x, static_shapes=True) for x in inputs]
    with fake_mode, enable_python_dispatcher():
        recorder = _PieceInputs(whole)
        recorder.run(*fakes)
    for name, piece_inputs in recorder.by_piece.items():
        piece = getattr(whole, name)
        if not any(node.target is reach_cut for node in piece.graph.nodes):
            piece.forward = _compile_piece(piece, piece_inputs, compiler)
    return whole.forward


def _piece_numbers(module: GraphModule) -> dict[Node, int]:
    """A cut is a piece of its own, and a write into an input that was touched begins one."""
    numbers = {}
    number = 0
    touched: set[Node] = set()
    for node in module.graph.nodes:
        if node.op == "output":
            continue
        if node.target is reach_cut:
            numbers[node] = number + 1
            number += 2
            touched.clear()
            continue
        if node.target == "index_copy_" and node.args[0] in touched:
            number += 1
            touched.clear()
        touched.update(x for x in node.all_input_nodes if x.op == "placeholder")
        numbers[node] = number
    return numbers


class _PieceInputs(Interpreter):
    """Runs the pieces on fake tensors, to learn the shapes and strides that each one gets."""

    def __init__(self, whole: GraphModule) -> None:
        super().__init__(whole)
        self.by_piece: dict[str, list[Any]] = {}

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.by_piece[target] = list(args)
        return super().call_module(target, args, kwargs)


def _compile_piece(
    piece: GraphModule, inputs: list[Tensor], compiler: Compiler
) -> Callable[..., Any]:
    """A back end takes only a graph that gives a tuple, and a piece may give one tensor."""
    [output] = piece.graph.find_nodes(op="output")
    [results] = output.args
    if not isinstance(results, Node):
        return compiler(piece, inputs)
    output.args = ((results,),)
    piece.recompile()
    compiled = compiler(piece, inputs)
    return lambda *args: compiled(*args)[0]

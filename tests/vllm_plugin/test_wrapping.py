"""A patch whose target has changed fails by name, and no patch goes around that check."""

import ast
import importlib
import inspect
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hpu_attn import vllm_plugin
from hpu_attn.vllm_plugin.versions import since, wrapping
from hpu_attn.vllm_plugin.versions.wrapping import PatchError, overrides

PLUGIN = Path(vllm_plugin.__file__).parent
# Python's own, and fields of transformers' that a configuration may lack. The tests against
# transformers show whether vLLM reads those.
NOT_VLLMS = {
    "__class__",
    "excepthook",
    "llama_4_scaling",
    "norm_topk_prob",
    "qkv_bias",
    "rope_type",
}


def new_engine():
    class Engine:
        limit = 1

        def step(self, request, *, wait=False):
            return request, wait

        @classmethod
        def read(cls, args):
            return cls, args

    return Engine


def enter_replaced(*arguments):
    with wrapping.replaced(*arguments):
        pass


def wrap_with(owner, name, function):
    """`function` gets the original as a further first parameter, as a wrapper does."""
    signature = inspect.signature(function)
    original = inspect.Parameter("original", inspect.Parameter.POSITIONAL_ONLY)

    def wrapper(original, *args, **kwargs):
        return function(*args, **kwargs)

    wrapper.__signature__ = signature.replace(parameters=[original, *signature.parameters.values()])
    wrapping.wrap(owner, name, wrapper)


def override_with(owner, name, function):
    overrides()(type("Ours", (owner,), {name: function}))


WAYS = [wrap_with, wrapping.precede, wrapping.replace, enter_replaced, override_with]


@pytest.mark.parametrize("way", WAYS)
def test_a_missing_target_fails_by_name(way):
    engine = new_engine()
    with pytest.raises(PatchError, match=r"vLLM 0\.\d+.*: Engine\.advance is missing"):
        way(engine, "advance", lambda *args, **kwargs: None)
    assert not hasattr(engine, "advance")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "ours",
    [
        lambda self, requests, *, wait=False: None,  # vLLM has renamed one
        lambda self, request: None,  # added one
        lambda self, request, *, wait=False, timeout=0: None,  # dropped one
        lambda self, *args, block=False, **kwargs: None,  # renamed the one that we pick out
        lambda self, wait, request: None,  # changed their order
    ],
)
def test_other_parameters_fail_by_name(way, ours):
    engine = new_engine()
    with pytest.raises(PatchError, match=r"Engine\.step takes \(request, wait\), not \("):
        way(engine, "step", ours)
    assert engine().step(5) == (5, False)


@pytest.mark.parametrize("way", WAYS)
def test_parameters_that_agree_are_accepted(way):
    for ours in (
        lambda engine, request, *, wait=False: None,
        lambda engine, *args, wait=False, **kwargs: None,
        lambda *args, **kwargs: None,
    ):
        engine = new_engine()
        way(engine, "step", ours)
        assert engine().step(5) in (None, (5, False))


def test_a_wrapped_class_method_gets_the_class_that_it_is_called_on():
    engine = new_engine()
    wrapping.wrap(engine, "read", lambda read, cls, args: read(cls, args + 1))
    derived = type("Derived", (engine,), {})
    assert derived.read(1) == (derived, 2)


def test_an_attribute_must_exist_to_be_replaced_and_must_not_to_be_added():
    engine = new_engine()
    with pytest.raises(PatchError, match=r"Engine\.limits is missing"):
        wrapping.replace(engine(), "limits", 2)
    with pytest.raises(PatchError, match=r"Engine\.limits is missing"):
        overrides()(type("Ours", (engine,), {"limits": 2}))
    with pytest.raises(PatchError, match=r"Engine\.limit exists"):
        wrapping.add(engine, "limit", 2)
    with pytest.raises(PatchError, match=r"Engine\.step exists"):
        overrides(adds=["step"])(type("Ours", (engine,), {"step": lambda self: None}))


def test_a_logger_that_has_moved_or_says_something_else_fails_by_name():
    with pytest.raises(PatchError, match=r"vllm\.entrypoints\.moved is missing"):
        wrapping.filter_log("vllm.entrypoints.moved", "args", bool)
    with pytest.raises(PatchError, match=r"vllm\.envs does not log 'a secret: %s'"):
        wrapping.filter_log("vllm.envs", "a secret: %s", bool)
    assert bool not in logging.getLogger("vllm.envs").filters


def test_our_patches_fail_on_a_vllm_that_has_changed(monkeypatch):
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels
    from vllm.v1.core.sched.scheduler import Scheduler

    from hpu_attn.vllm_plugin.versions import engine_patches, scheduler

    monkeypatch.delattr(OpenAIServingModels, "load_lora_adapter")
    with pytest.raises(PatchError, match=r"OpenAIServingModels\.load_lora_adapter is missing"):
        engine_patches._patch_lora_routes.__wrapped__()
    monkeypatch.delattr(Scheduler, "_preempt_request")
    with pytest.raises(PatchError, match=r"Scheduler\._preempt_request is missing"):
        exec(Path(scheduler.__file__).read_text(), {"__name__": scheduler.__name__})


def test_a_mend_that_finds_no_module_fails_by_name():
    from hpu_attn.vllm_plugin.versions.mends import mend_modules

    text = SimpleNamespace(model_type="minicpm3", qk_rope_head_dim=8)
    model = SimpleNamespace(hf_text_config=text, using_transformers_backend=lambda: False)
    with pytest.raises(PatchError, match="Linear has no module named q_a_layernorm"):
        mend_modules(torch.nn.Linear(1, 1), model)


# No patch goes around the checks


def sources():
    files = sorted(set(PLUGIN.rglob("*.py")) - {Path(wrapping.__file__)})
    return {file: ast.parse(file.read_text()) for file in files}


def root_of(node):
    return re.match(r"(?:type\()?(\w*)", ast.unparse(node))[1]


def names_from_vllm(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm":
            names |= {alias.asname or alias.name for alias in node.names}
    return names | {"vllm", "uvicorn"}


def bypasses(tree, attributes_we_read):
    """The writes to what vLLM exports, or to an attribute that only vLLM can be meant to read."""
    theirs = names_from_vllm(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            if root_of(node) in theirs or node.attr not in attributes_we_read:
                yield node
        elif isinstance(node, ast.Call) and node.args:
            function = ast.unparse(node.func)
            if function in ("setattr", "delattr", "patch.object", "patch.multiple"):
                if root_of(node.args[0]) in theirs:
                    yield node
            elif function == "patch" or function.endswith(".addFilter"):
                yield node


def attributes_read_by(trees):
    nodes = [node for tree in trees for node in ast.walk(tree)]
    read = [x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Load)]
    read += [x.target for x in nodes if isinstance(x, ast.AugAssign)]
    return {x.attr for x in read if isinstance(x, ast.Attribute)}


@pytest.mark.parametrize(
    "line",
    [
        "Engine.step = step",
        "vllm.envs.FLAG = 1",
        "setattr(Engine, name, step)",
        "patch.object(type(Engine), 'step', step)",
        "logging.getLogger('vllm.engine').addFilter(mask)",
        "request.skip_next_step = True",
    ],
)
def test_the_search_finds_each_kind_of_bypass(line):
    tree = ast.parse(f"from vllm.engine import Engine\n{line}")
    assert len(list(bypasses(tree, {"step", "FLAG"}))) == 1


def test_no_patch_bypasses_the_checks():
    trees = sources()
    read = attributes_read_by(ast.parse(file.read_text()) for file in PLUGIN.parent.rglob("*.py"))
    found = [
        f"{file.relative_to(PLUGIN)}: {ast.unparse(node)}"
        for file, tree in trees.items()
        for node in bypasses(tree, read | NOT_VLLMS)
    ]
    assert found == []


def test_every_class_that_derives_from_one_of_vllms_is_checked():
    unused = {"queues_0_26"} if since("0.35") else {"queues_0_35"}
    unchecked, count = [], 0
    for file, tree in sources().items():
        if file.stem in unused:
            continue
        parts = file.relative_to(PLUGIN).with_suffix("").parts
        module = importlib.import_module(".".join([vllm_plugin.__name__, *parts]))
        for node in ast.walk(tree):
            if not isinstance(node, ast.ClassDef):
                continue
            bases = [eval(ast.unparse(base), vars(module)) for base in node.bases]
            if any(is_vllms(kind) for base in bases for kind in getattr(base, "__mro__", ())):
                count += 1
                if "overrides" not in map(root_of, node.decorator_list):
                    unchecked.append(f"{file.relative_to(PLUGIN)}: {node.name}")
    assert count > 30
    assert unchecked == []


def is_vllms(kind):
    """A protocol only marks a model of ours, and has nothing to override."""
    return kind.__module__.startswith("vllm.") and not getattr(kind, "_is_protocol", False)

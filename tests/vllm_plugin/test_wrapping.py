"""Every patch is in the table, and one whose target has changed fails by name."""

import ast
import importlib
import inspect
import logging
import pkgutil
import re
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hpu_attn import vllm_plugin
from hpu_attn.vllm_plugin.versions import TESTED_VERSIONS, since, wrapping
from hpu_attn.vllm_plugin.versions.patch_record import Patch, Way, When
from hpu_attn.vllm_plugin.versions.patch_table import PATCHES
from hpu_attn.vllm_plugin.versions.target_checks import PatchError
from hpu_attn.vllm_plugin.versions.wrapping import UnlistedPatchError, overrides

PLUGIN = Path(vllm_plugin.__file__).parent
# Python's own, torch's, and fields of transformers' that a configuration may lack. The tests
# against transformers show whether vLLM reads those.
NOT_VLLMS = {
    "__class__",
    "empty_host_cache",
    "excepthook",
    "llama_4_scaling",
    "norm_topk_prob",
    "qkv_bias",
    "rope_type",
}
MADE_IN_PLACE = (When.ON_ONE_OBJECT, When.FOR_A_WHILE, When.IN_A_SUBCLASS)


@pytest.fixture
def table(monkeypatch):
    """An empty table in place of the real one. The patches of this process stay as they are."""
    rows = {when: [] for when in When}
    monkeypatch.setattr(wrapping, "PATCHES", rows)
    monkeypatch.setattr(wrapping, "_is_needed", wrapping._is_needed.__wrapped__)
    monkeypatch.setattr(wrapping, "apply", wrapping.apply.__wrapped__)
    monkeypatch.setitem(sys.modules, "their_code", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "hpu_attn.vllm_plugin.our_code", SimpleNamespace())
    return rows


def apply_row(way, target, ours, **releases):
    sys.modules["hpu_attn.vllm_plugin.our_code"].ours = ours
    wrapping.PATCHES[When.MODEL_LOADS] = [
        Patch(way, target, "our_code:ours", "A test.", **releases)
    ]
    wrapping.apply(When.MODEL_LOADS)


def patch_class(way, owner, name, ours, **releases):
    sys.modules["their_code"].Engine = owner
    apply_row(way, f"their_code:Engine.{name}", ours, **releases)


def list_row(when, way, name, **releases):
    wrapping.PATCHES[when].append(Patch(way, f"Engine.{name}", "our_code", "A test.", **releases))


def new_engine():
    class Engine:
        limit = 1

        def step(self, request, *, wait=False):
            return request, wait

        @classmethod
        def read(cls, args):
            return cls, args

        def _pause(self):
            pass

    return Engine


def replace_in_place(owner, name, value):
    list_row(When.ON_ONE_OBJECT, Way.REPLACE, name)
    wrapping.replace(owner, name, value)


def replace_for_a_while(owner, name, value):
    list_row(When.FOR_A_WHILE, Way.REPLACE, name)
    with wrapping.replaced(owner, name, value):
        pass


def replace_with(owner, name, function):
    patch_class(Way.REPLACE, owner, name, function)


def precede_with(owner, name, function):
    patch_class(Way.PRECEDE, owner, name, function)


def wrap_with(owner, name, function):
    """`function` gets the original as a further first parameter, as a wrapper does."""
    signature = inspect.signature(function)
    original = inspect.Parameter("original", inspect.Parameter.POSITIONAL_ONLY)

    def wrapper(original, *args, **kwargs):
        return function(*args, **kwargs)

    wrapper.__signature__ = signature.replace(parameters=[original, *signature.parameters.values()])
    patch_class(Way.WRAP, owner, name, wrapper)


def override_with(owner, name, function):
    overrides()(type("Ours", (owner,), {name: function}))


WAYS = [wrap_with, precede_with, replace_with, replace_in_place, replace_for_a_while, override_with]


@pytest.mark.parametrize("way", WAYS)
def test_a_missing_target_fails_by_name(table, way):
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
def test_other_parameters_fail_by_name(table, way, ours):
    engine = new_engine()
    with pytest.raises(PatchError, match=r"Engine\.step takes \(request, wait\), not \("):
        way(engine, "step", ours)
    assert engine().step(5) == (5, False)


@pytest.mark.parametrize("way", WAYS)
def test_parameters_that_agree_are_accepted(table, way):
    for ours in (
        lambda engine, request, *, wait=False: None,
        lambda engine, *args, wait=False, **kwargs: None,
        lambda *args, **kwargs: None,
    ):
        engine = new_engine()
        way(engine, "step", ours)
        assert engine().step(5) in (None, (5, False))


def test_a_wrapped_class_method_gets_the_class_that_it_is_called_on(table):
    engine = new_engine()
    patch_class(Way.WRAP, engine, "read", lambda read, cls, args: read(cls, args + 1))
    derived = type("Derived", (engine,), {})
    assert derived.read(1) == (derived, 2)


def test_an_attribute_must_exist_to_be_replaced_and_must_not_to_be_added(table):
    engine = new_engine()
    with pytest.raises(PatchError, match=r"Engine\.limits is missing"):
        replace_in_place(engine(), "limits", 2)
    with pytest.raises(PatchError, match=r"Engine\.limits is missing"):
        overrides()(type("Ours", (engine,), {"limits": 2}))
    with pytest.raises(PatchError, match=r"Engine\.limit exists"):
        patch_class(Way.ADD, engine, "limit", 2)
    with pytest.raises(PatchError, match=r"Engine\.step exists"):
        overrides(adds=["step"])(type("Ours", (engine,), {"step": lambda self: None}))


def test_a_logger_that_has_moved_or_says_something_else_fails_by_name(table):
    with pytest.raises(PatchError, match=r"vllm\.entrypoints\.moved is missing"):
        apply_row(Way.FILTER_LOG, "vllm.entrypoints.moved:args", bool)
    with pytest.raises(PatchError, match=r"vllm\.envs does not log 'a secret: %s'"):
        apply_row(Way.FILTER_LOG, "vllm.envs:a secret: %s", bool)
    assert bool not in logging.getLogger("vllm.envs").filters


@pytest.mark.parametrize(
    "target", ["vllm.moved:Engine.step", "vllm.envs:Engine.step", "vllm:moved"]
)
def test_a_module_or_class_that_has_moved_fails_by_name(table, target):
    with pytest.raises(PatchError, match=target.replace(":", ".")):
        apply_row(Way.EDIT, target, print)


@pytest.mark.parametrize(
    ("releases", "is_needed"),
    [
        ({"since": "0.1"}, True),
        ({"since": "99.0"}, False),
        ({"before": "0.1"}, False),
        ({"since": "0.1", "before": "99.0"}, True),
    ],
)
def test_a_patch_is_made_only_in_the_releases_of_its_row(table, releases, is_needed):
    kind = new_engine()
    patch_class(Way.REPLACE, kind, "limit", 2, **releases)
    assert (kind.limit == 2) == is_needed
    engine = kind()
    list_row(When.ON_ONE_OBJECT, Way.REPLACE, "limit", **releases)
    wrapping.replace(engine, "limit", 3)
    assert (engine.limit == 3) == is_needed


@pytest.mark.parametrize(
    "patch",
    [
        lambda engine: wrapping.replace(engine, "limit", 2),
        lambda engine: wrapping.replaced(engine, "limit", 2).__enter__(),
        lambda engine: wrapping.add(engine, "other", 2),
        lambda engine: wrapping.wrap(engine, "step", lambda *args, **kwargs: None),
        lambda engine: wrapping.edited(engine, "limit"),
        lambda engine: overrides()(type("Ours", (type(engine),), {"_pause": lambda self: None})),
    ],
)
def test_a_patch_that_the_table_lacks_is_refused(patch):
    engine = new_engine()()
    with pytest.raises(UnlistedPatchError, match=r"needs a row in versions/patch_table\.py"):
        patch(engine)
    assert vars(engine) == {}


def test_our_patches_fail_on_a_vllm_that_has_changed(monkeypatch):
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels
    from vllm.v1.core.sched.scheduler import Scheduler

    from hpu_attn.vllm_plugin.versions import scheduler

    monkeypatch.delattr(OpenAIServingModels, "load_lora_adapter")
    with pytest.raises(PatchError, match=r"OpenAIServingModels\.load_lora_adapter is missing"):
        wrapping.apply.__wrapped__(When.LORA_IS_ENABLED)
    monkeypatch.delattr(Scheduler, "_preempt_request")
    with pytest.raises(PatchError, match=r"Scheduler\._preempt_request is missing"):
        exec(Path(scheduler.__file__).read_text(), {"__name__": scheduler.__name__})


def test_a_mend_that_finds_no_module_fails_by_name():
    from hpu_attn.vllm_plugin.versions.mends import mend_modules

    text = SimpleNamespace(model_type="minicpm3", qk_rope_head_dim=8)
    model = SimpleNamespace(hf_text_config=text, using_transformers_backend=lambda: False)
    with pytest.raises(PatchError, match="Linear has no module named q_a_layernorm"):
        mend_modules(torch.nn.Linear(1, 1), model)


# The table and the code agree


def rows(*moments):
    return [patch for when in moments for patch in PATCHES[when]]


def test_each_row_has_a_reason_and_names_only_tested_releases():
    tested = [version.rpartition(".")[0] for version in TESTED_VERSIONS]
    for patch in rows(*When):
        assert patch.reason.endswith("."), patch
        assert {patch.since, patch.before} <= {None, *tested[1:]}, patch


@pytest.mark.parametrize("when", [when for when in When if when not in MADE_IN_PLACE])
def test_each_moment_comes_and_its_patches_fit_the_installed_vllm(when):
    assert any(f"apply({when})" in ast.unparse(tree) for tree in sources().values())
    pkgutil.resolve_name("vllm.platforms:current_platform")
    # The later moments do not come in every process, so here their patches are only checked.
    with (
        mock.patch.object(wrapping, "setattr", create=True),
        mock.patch.object(wrapping.checks, "check_absent"),  # An earlier test may have added it.
        mock.patch.object(logging.Logger, "addFilter"),
        mock.patch.dict(wrapping._WAYS, {Way.EDIT: lambda owner, name, _: getattr(owner, name)}),
    ):
        wrapping.apply.__wrapped__(when)


def test_the_table_lists_just_the_patches_that_modules_make_in_place():
    """A name that is no literal is looked up in the table when the patch is made."""
    listed = {
        (patch.by, attribute)
        for patch in rows(When.ON_ONE_OBJECT, When.FOR_A_WHILE)
        for attribute in patch.attributes
    }
    made, named = set(), set()
    for file, tree in sources().items():
        module = module_of(file)
        for name in patched_names(tree):
            if isinstance(name, ast.Constant):
                made.add((module, name.value))
            else:
                literals = [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]
                named |= {(module, literal.value) for literal in literals}
    assert made - listed == set()
    assert listed - made - named == set()


def patched_names(tree):
    """The second argument of each call to one of `wrapping`'s functions."""
    functions = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == wrapping.__name__:
            functions |= {alias.asname or alias.name for alias in node.names}
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and len(node.args) > 1]
    return [call.args[1] for call in calls if ast.unparse(call.func) in functions]


def test_each_listed_override_is_in_its_module():
    for patch in rows(When.IN_A_SUBCLASS):
        tree = sources()[PLUGIN / f"{patch.by.replace('.', '/')}.py"]
        for name in patch.attributes:
            assert any(getattr(node, "name", "") == name for node in ast.walk(tree)), patch


def module_of(file):
    return ".".join(file.relative_to(PLUGIN).with_suffix("").parts)


# No patch goes around the checks


@cache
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
        module = importlib.import_module(f"{vllm_plugin.__name__}.{module_of(file)}")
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

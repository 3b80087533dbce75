"""What one row of `patch_table.py` says about a patch of vLLM."""

from dataclasses import dataclass
from enum import Enum, auto

from hpu_attn.vllm_plugin import versions


class Way(Enum):
    """What a patch does to its target, with the function, class or value that `by` names."""

    WRAP = auto()  # Ours is called in its place, with the original and then the arguments.
    PRECEDE = auto()  # Ours is called first, with the same arguments.
    REPLACE = auto()
    ADD = auto()  # vLLM must not have an attribute of this name.
    EDIT = auto()  # Ours gets the target, such as a registry, and changes it in place.
    FILTER_LOG = auto()  # Ours filters a module's log. The target is "module:text of the message".
    OVERRIDE = auto()  # A subclass of ours overrides this private method.


class When(Enum):
    """When a patch is applied. A target is imported only then."""

    # `wrapping.apply` makes these patches, once in a process.
    PLATFORM_LOADS = auto()  # Most of vLLM cannot be imported yet.
    FRONT_END_STARTS = auto()  # before vLLM reads a model's configuration
    FLAGS_ARE_PARSED = auto()  # only under a command such as `vllm serve`
    EVERY_PROCESS_STARTS = auto()  # the front end, the engine core and each worker
    ENGINE_IS_CONFIGURED = auto()  # also in each process that unpickles the configuration
    ASYNC_ENGINE_STARTS = auto()  # Only such a process may serve HTTP.
    LORA_IS_ENABLED = auto()
    POOLING_IS_SERVED = auto()  # in the front end
    QUANTIZATION_IS_CHOSEN = auto()
    MODEL_LOADS = auto()
    HYBRID_LOADS = auto()
    MISTRALS_IMAGE_CODE_LOADS = auto()
    TRANSFORMERS_CODE_LOADS = auto()

    # The module that `by` names makes these, since only it has the object or knows the moment.
    ON_ONE_OBJECT = auto()
    FOR_A_WHILE = auto()
    IN_A_SUBCLASS = auto()


@dataclass(frozen=True)
class Patch:
    way: Way
    # "module:Class.attribute" or "module:attribute". The module is left out if `apply` does not
    # make the patch. Several targets get the same patch.
    target: str | list[str]
    by: str  # "module:name", or "module" alone, within `hpu_attn.vllm_plugin`
    reason: str
    since: str | None = None  # the first release of vLLM that needs it
    before: str | None = None  # the first release that does not

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target

    @property
    def attributes(self) -> list[str]:
        """The last name of each target."""
        return [target.rpartition(".")[2] for target in self.targets]

    @property
    def is_needed(self) -> bool:
        """Whether the installed vLLM needs this patch."""
        if self.since and not versions.since(self.since):
            return False
        return not (self.before and versions.since(self.before))

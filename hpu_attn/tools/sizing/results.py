"""What `hpu-attn plan` finds. These fields are its JSON: to change one needs a new version."""

from dataclasses import asdict, dataclass, field

FORMAT_VERSION = 1
MOST_TENSOR_RANKS = 64  # that are tried for a model that does not fit
LABEL = "ESTIMATE from the model's config: no weights were loaded, and nothing ran or was timed"


@dataclass(frozen=True)
class CardMemory:
    """In bytes, on each card of one pipeline stage."""

    total: int
    weights: int  # of the text model, with the rotary tables and the LoRA slots
    largest_step: int  # with the engine's buffers. It may be the vision tower's.
    graphs: int
    cache: int
    states: int = 0  # of the running requests, in recurrent layers
    tower: int = 0  # the vision tower's weights
    encoder_cache: int = 0

    @property
    def unused(self) -> int:
        used = self.weights + self.largest_step + self.graphs + self.cache + self.states
        return max(0, self.total - used - self.tower - self.encoder_cache)


@dataclass(frozen=True)
class Sequences:
    context: int
    in_cache: int
    running: int  # also within --max-num-seqs


@dataclass(frozen=True)
class Cache:
    blocks: int
    block_size: int
    dtype: str
    block_tables: int  # that each sequence has
    # These two are the figures of vLLM's log, for sequences of --max-model-len.
    tokens: int
    concurrency: float
    sequences: list[Sequences]


@dataclass(frozen=True)
class Graphs:
    """The shapes that each rank warms up."""

    decode: int
    prompt: int
    others: int  # of the sampler, block moves and other small programs
    captured: bool
    warm_up_seconds: float


@dataclass(frozen=True)
class Images:
    most_tokens: int  # of one image
    cache_tokens: int  # that the encoder cache holds
    buckets: int  # of the vision tower
    tower_peak: int  # bytes, for the largest image and with the inputs of all buckets


@dataclass(frozen=True)
class StepCost:
    """Bytes and multiplications are those of one card of each stage, added up."""

    kind: str  # "decode" or "prompt"
    sequences: int
    context: int  # the length of each, this step's tokens included
    shared_context: int
    tokens: int
    path: str | None  # of a decode
    reason: str | None  # for that path
    forward_passes: int
    padded_tokens: int
    blocks_in_use: int | None  # by a decode, in the layers of the widest window
    blocks_read: int | None
    weight_bytes: int
    cache_bytes: int
    total_bytes: int
    multiplications: int
    ceiling_tokens_per_second: float
    expected_ms: float  # by the model of a card's time, through all stages and the LM head


@dataclass(frozen=True)
class Latency:
    """Of one request that has the server to itself, and finds nothing in the prefix cache."""

    context: int  # the length of its prompt
    first_token_ms: float  # or to the result of a pooling model
    between_tokens_ms: float | None  # A pooling model has none.


@dataclass(frozen=True)
class Form:
    """One of the ways to hold an MXFP4 checkpoint's experts, on the same cards."""

    quantization: str  # "mxfp4" or "fp8"
    weights: int  # bytes on the fullest card
    cache_tokens: int | None  # None if it does not fit
    context: int
    decode_ms: dict[int, float]  # by the batch's size, at that context


@dataclass(frozen=True)
class Estimate:
    model: str
    architecture: str
    dtype: str
    quantization: str | None
    profile: str
    bandwidth_gb_s: float
    tensor_parallel_size: int
    pipeline_parallel_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    memory: list[CardMemory]  # by pipeline stage
    shortage: str | None  # why the model does not fit
    data_parallel_size: int = 1  # Every figure is that of one replica.
    smallest_tensor_parallel_size: int | None = None  # that fits, if the one asked for does not
    fp8_flags_that_fit: list[str] = field(default_factory=list)  # Each is enough on its own.
    task: str = "generate"  # or "embed" or "classify", for a pooling model
    cache: Cache | None = None  # An encoder has none.
    graphs: Graphs | None = None
    images: Images | None = None
    steps: list[StepCost] = field(default_factory=list)
    latencies: list[Latency] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return self.shortage is None

    def as_json(self) -> dict[str, object]:
        return {
            "format_version": FORMAT_VERSION,
            "estimated": True,
            "label": LABEL,
            "fits": self.fits,
            **asdict(self),
        }

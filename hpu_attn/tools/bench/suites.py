"""Every suite, by name."""

from collections.abc import Callable, Iterator

from hpu_attn.tools.bench.decode import peer, reference, sweep
from hpu_attn.tools.bench.floors import floors
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.launches import launch
from hpu_attn.tools.bench.mixed_steps import steps
from hpu_attn.tools.bench.placement import placement
from hpu_attn.tools.bench.planning import plan
from hpu_attn.tools.bench.prefill import memory, prefill, scaling
from hpu_attn.tools.bench.recurrent import recurrent
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.sampling import sampler
from hpu_attn.tools.bench.serving import perplexity, serving
from hpu_attn.tools.bench.sharing import drafts, prefixes, windows
from hpu_attn.tools.bench.writes import writes

SUITES: dict[str, Callable[[Harness], Iterator[Row]]] = {
    suite.__name__: suite
    for suite in (
        reference,
        plan,
        memory,
        sweep,
        floors,
        prefill,
        scaling,
        writes,
        prefixes,
        drafts,
        windows,
        recurrent,
        launch,
        steps,
        sampler,
        peer,
        placement,
        serving,
        perplexity,
    )
}

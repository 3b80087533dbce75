"""Writes the sweep's result into the models page, between its two markers."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
# Words of a refusal, and the cause that the page gives for it.
_CAUSES = {
    "without attention": "No attention layers",
    "recurrent layers": "A hybrid other than [those that are served](#hybrid-models)",
    "multimodal model": "A multimodal class",
    "own class of expert": "Its experts, [from vLLM 0.30](#other-releases-of-vllm)",
    "sparse MLA": "Sparse MLA",
}
_UNVERIFIED = "[Unverified](#unverified-models): the tiny model does not load, or differs"


def write_tables(results):
    served = [result for result in results if result.base.verdict == "served"]
    refused = [result for result in results if result.base.verdict != "served"]
    write_between_markers("sweep", f"{_served_table(served)}\n\n{_refused_table(refused)}")


def _markers(name):
    return f"<!-- {name} -->", f"<!-- end of {name} -->"


def read_between_markers(name):
    opening, closing = _markers(name)
    _, rest = PAGE.read_text().split(opening)
    text, _ = rest.split(closing)
    return text


def write_between_markers(name, text, page=PAGE):
    opening, closing = _markers(name)
    before, rest = page.read_text().split(opening)
    _, after = rest.split(closing)
    page.write_text(f"{before}{opening}\n{text}\n{closing}{after}")


def _served_table(results):
    rows = ["| Served | Variants that match | Fields with a refused value |", "|---|---|---|"]
    for result in results:
        matching = sum(outcome.verdict == "served" for outcome in result.variants.values())
        refused = (name for name, outcome in result.variants.items() if outcome.verdict != "served")
        fields = dict.fromkeys(re.split("[=:]", name)[0] for name in refused)
        fields.pop("is_causal", None)  # No family is served without it.
        rows.append(f"| `{result.model_type}` | {matching} | {_listed(fields)} |")
    return "\n".join(rows)


def _refused_table(results):
    by_cause = {cause: [] for cause in (*_CAUSES.values(), _UNVERIFIED)}
    for result in results:
        causes = (cause for words, cause in _CAUSES.items() if words in result.base.detail)
        by_cause[next(causes, _UNVERIFIED)].append(result.model_type)
    rows = ["| Refused for | Families |", "|---|---|"]
    rows += [f"| {cause} | {_listed(types)} |" for cause, types in by_cause.items()]
    return "\n".join(rows)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)

"""Writes the sweep's result into the models page, between its two markers."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_HEADER_LINES = 2
# Words of a refusal, and the cause that the page gives for it.
_CAUSES = {
    "without attention": "No attention layers",
    "recurrent layers": "A hybrid other than [those that are served](#hybrid-models)",
    "own class of expert": "Its experts, [from vLLM 0.30](#other-releases-of-vllm)",
    "sparse MLA": "Sparse MLA",
}
_UNVERIFIED = "[Unverified](#unverified-models): the tiny model does not load, or differs"


def write_tables(results):
    """The other families stay as the page has them."""
    served_rows, refusal_causes = _read_tables()
    for result in results:
        served_rows.pop(result.model_type, None)
        refusal_causes.pop(result.model_type, None)
        if result.base.verdict == "served":
            served_rows[result.model_type] = _served_row(result)
        else:
            causes = (cause for words, cause in _CAUSES.items() if words in result.base.detail)
            refusal_causes[result.model_type] = next(causes, _UNVERIFIED)

    lines = ["| Served | Variants that match | Fields with a refused value |", "|---|---|---|"]
    lines += [served_rows[model_type] for model_type in sorted(served_rows)]
    lines += ["", "| Refused for | Families |", "|---|---|"]
    for cause in (*_CAUSES.values(), _UNVERIFIED):
        if types := sorted(name for name, found in refusal_causes.items() if found == cause):
            lines.append(f"| {cause} | {_listed(types)} |")
    write_between_markers("sweep", "\n".join(lines))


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


def _read_tables():
    """Give each served family's row and each refused family's cause, by `model_type`."""
    served, refused = read_between_markers("sweep").strip().split("\n\n")
    served_rows = {row.split("`")[1]: row for row in served.splitlines()[_HEADER_LINES:]}
    refusal_causes = {}
    for row in refused.splitlines()[_HEADER_LINES:]:
        cause, types = row.strip("| ").split(" | ")
        refusal_causes |= dict.fromkeys(re.findall(r"`(\S+)`", types), cause)
    return served_rows, refusal_causes


def _served_row(result):
    matching = sum(outcome.verdict == "served" for outcome in result.variants.values())
    refused = (name for name, outcome in result.variants.items() if outcome.verdict != "served")
    fields = dict.fromkeys(re.split("[=:]", name)[0] for name in refused)
    fields.pop("is_causal", None)  # No family is served without it.
    return f"| `{result.model_type}` | {matching} | {_listed(fields)} |"


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)

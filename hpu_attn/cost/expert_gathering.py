"""When a Gaudi gathers the FP8 experts that a pass chose, in place of calling Habana's operator.

That operator takes long however few experts are chosen. vllm-gaudi's users found a gather faster up
to 0.2 to 0.4 of a rank's experts. The experts' layers follow this rule, and so does their price.
"""

_LARGEST_SHARE = 1 / 4


def most_gathered_tokens(top_k: int, held_experts: int) -> int:
    """The most tokens of a pass, padding included, that gather their experts. It may be zero.

    Such a pass gathers `tokens * top_k` of the `held_experts` of its rank. Shapes are static, so a
    choice that repeats another, or that names another rank's expert, is gathered too.
    """
    return int(held_experts * _LARGEST_SHARE) // top_k


def most_gathered_biased_tokens(top_k: int, held_experts: int) -> int:
    """The same for gpt-oss's experts, all of which a larger pass runs.

    A gathered expert's weights are read, written and read again, so under a third are worth it.
    """
    return (held_experts - 1) // (3 * top_k)


def most_gathered_int4_tokens(top_k: int, held_experts: int) -> int:
    """The same for int4 experts, all of which a larger pass widens.

    So a pass widens no more experts than its tokens have choices.
    """
    return held_experts // top_k

"""Asks Redis which groups of keys it holds, in few commands.

It asks with TOUCH, which counts as EXISTS does and keeps the keys recent in the server's own order.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from redis.crc import key_slot

from hpu_attn.pool.redis_client import RedisClient

_SAMPLED = 8  # keys of a group


def held_groups(client: RedisClient, groups: Sequence[Sequence[str]]) -> list[bool]:
    """For each group, whether all of its keys are there."""
    if client.is_cluster:
        return _held_in_a_cluster(client, groups)
    counts = client.run([("TOUCH", *group) for group in groups])
    return [count == len(group) for count, group in zip(counts, groups, strict=True)]


def _held_in_a_cluster(client: RedisClient, groups: Sequence[Sequence[str]]) -> list[bool]:
    """A command may name only keys of one slot, and a group's keys lie in many.

    So keys are asked for by slot, across the groups. That answer is a mere count, which tells most
    if all are there. Hence a sample of each group first weeds out nearly all that are not whole.
    """
    samples = [group[:: -max(len(group) // _SAMPLED, 1)] for group in groups]
    missing = _missing(client, (key for sample in samples for key in sample))
    unsure = [
        group
        for group, sample in zip(groups, samples, strict=True)
        if len(sample) < len(group) and missing.isdisjoint(sample)
    ]
    missing |= _missing(client, (key for group in unsure for key in group))
    return [missing.isdisjoint(group) for group in groups]


def _missing(client: RedisClient, keys: Iterable[str]) -> set[str]:
    by_slot = defaultdict(list)
    for key in keys:
        by_slot[key_slot(key.encode())].append(key)
    counts = client.attempt([("TOUCH", *together) for together in by_slot.values()])
    missing = set()
    unclear = []
    for together, count in zip(by_slot.values(), counts, strict=True):
        if count == 0:
            missing.update(together)
        elif count != len(together):  # A slot that is being moved refuses several keys at once.
            unclear += together
    counts = client.run([("TOUCH", key) for key in unclear])
    return missing | {key for key, count in zip(unclear, counts, strict=True) if not count}

from habana_frameworks import machine


class _Compilations:
    """As on a card, an eager operator does not count: the bridge reports only its graph compiler.

    A card in lazy mode also counts what it launches outside graphs, which the double cannot see.
    """

    def stats(self):
        count = machine.calls["compile"] + machine.calls["capture"]
        return [("TotalNumber", count), ("TotalTime", 0), ("AvgTime", 0)]


class _Fallbacks:
    def stats(self):
        by_operator = dict(machine.host_fallbacks)
        return [("TotalNumber", sum(by_operator.values())), ("FallbackOps", by_operator)]


def metric_global(name):
    return {"graph_compilation": _Compilations(), "cpu_fallback": _Fallbacks()}.get(name)

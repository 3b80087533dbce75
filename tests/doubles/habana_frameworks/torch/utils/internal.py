from habana_frameworks import machine


def is_lazy():
    return machine.lazy

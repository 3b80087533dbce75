from enum import IntEnum

from habana_frameworks import machine


class synDeviceType(IntEnum):
    """The numbers are arbitrary, so that nothing can rely on them."""

    synDeviceGaudi = 11
    synDeviceGaudi2 = 12
    synDeviceGaudi3 = 13


def _get_device_type():
    """A plain int. It takes no card, and with none it names no member."""
    return 10 + machine.generation if machine.cards else 0

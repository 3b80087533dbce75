from habana_frameworks import machine


def mark_step(device_str="", sync=False):
    """Outside lazy mode the real one does nothing either."""
    if machine.lazy:
        machine.calls["mark_step"] += 1
    if machine.capturing:
        machine.capturing.mark_step()

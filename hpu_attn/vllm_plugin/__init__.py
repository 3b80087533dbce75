def register_platform() -> None:
    return None

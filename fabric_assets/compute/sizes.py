"""The node sizes that Fabric offers."""

CORES_BY_SIZE = {"28g": 4, "56g": 8, "112g": 16, "224g": 32, "400g": 64}


def check_size(size: str | None) -> str | None:
    if size is not None and size not in CORES_BY_SIZE:
        offered = ", ".join(f"{name} ({cores} cores)" for name, cores in CORES_BY_SIZE.items())
        raise ValueError(f"Fabric does not offer the size '{size}'; use {offered}")
    return size

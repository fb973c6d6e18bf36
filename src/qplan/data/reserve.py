"""The part of a memory that a preset leaves to the operating system."""

_MOST = 0.25  # a board with little memory runs a leaner system


def reserve_of(usual_bytes: float, memory_bytes: float) -> int:
    """What is reserved of this much memory, on hardware whose system usually takes `usual_bytes`."""
    return round(min(usual_bytes, _MOST * memory_bytes))


def memory_for(used_bytes: float, usable_bytes: int, reserved_bytes: int) -> float:
    """A size to raise a memory to, so that `used_bytes` fit even if its reserve grows with it."""
    if reserved_bytes and abs(reserved_bytes - _MOST * (usable_bytes + reserved_bytes)) <= 1:
        return used_bytes / (1 - _MOST) + 1
    return used_bytes + reserved_bytes

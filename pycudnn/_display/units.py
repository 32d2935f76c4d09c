"""Formats times, sizes, ratios and counts."""


def duration(us: float | None) -> str:
    if us is None:
        return ""
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(us) >= 10 * scale:
            return f"{us / scale:.1f} {unit}"
    return f"{us:.1f} us"


def size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes} B"


def ratio(time_us: float | None, other_us: float | None) -> str:
    return f"{time_us / other_us:.2f}x" if time_us and other_us else ""


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"

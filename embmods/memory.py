"""The cache of freed CPU outputs, which spares large calls their page faults."""

from embmods._ops import operator

_empty_cache = operator("empty_cache")
_cached_bytes = operator("cached_bytes")
_set_cache_limit = operator("set_cache_limit")


def empty_cache() -> None:
    """Give all memory kept for reuse back to the system."""
    _empty_cache()


def cached_bytes() -> int:
    """Return how much memory is kept for reuse now. Outputs still in use do not count."""
    return _cached_bytes()


def set_cache_limit(num_bytes: int) -> int:
    """Bound the memory kept for reuse, and return the previous bound. 0 turns reuse off."""
    return _set_cache_limit(num_bytes)

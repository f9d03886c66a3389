"""Groups and quartiles of plain values."""

from collections.abc import Callable, Iterable


def group_by[T, K](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def compute_upper_quartile(values: Iterable[float]) -> float:
    """Return the upper quartile of `values`, or 0 if there are none.

    Of link throughputs, it is a healthy link's even if up to three in four are slow.
    """
    ordered = sorted(values)
    return ordered[len(ordered) * 3 // 4] if ordered else 0.0

"""SIMD vector operations on unaligned arrays of any length."""

from ....runtime.arrays import Floats, Ints
from ....runtime.jit.inline import subroutine
from ....runtime.jit.simd import LANES, broadcast, load_masked, reduce_sum, store_masked


@subroutine
def fill_vector(target: Floats, value: float) -> None:
    for i in range(0, len(target), LANES):
        store_masked(target, i, len(target), broadcast(value))


@subroutine
def copy_vector(target: Floats, source: Floats) -> None:
    for i in range(0, len(target), LANES):
        store_masked(target, i, len(target), load_masked(source, i, len(target)))


@subroutine
def add_scaled(target: Floats, factor: float, source: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store_masked(
            target, i, count, load_masked(target, i, count) + factor * load_masked(source, i, count)
        )


@subroutine
def dot_product(left: Floats, right: Floats, count: int) -> float:
    total = broadcast(0.0)
    for i in range(0, count, LANES):
        total += load_masked(left, i, count) * load_masked(right, i, count)
    return float(reduce_sum(total))


@subroutine
def add_scaled_rows(
    target: Floats, weights: Floats, rows: Floats, row_length: Ints, start: int, end: int
) -> int:
    """Add `weights[start:end] @ rows[start:end]` to `target`, and return the multiplication count.

    Row `j` is zero from `row_length[j]` on. Four rows are added per pass, to reduce memory traffic.
    """
    a = b = c = pending_count = count = products = 0
    for j in range(start, end):
        if weights[j] == 0:
            continue
        pending_count = pending_count + 1
        count = max(count, row_length[j])
        products = products + row_length[j]
        if pending_count == 4:
            wa, wb, wc, wj = weights[a], weights[b], weights[c], weights[j]
            ra, rb, rc, rj = rows[a], rows[b], rows[c], rows[j]
            for i in range(0, count, LANES):
                total = (
                    load_masked(target, i, count)
                    + wa * load_masked(ra, i, count)
                    + wb * load_masked(rb, i, count)
                )
                store_masked(
                    target,
                    i,
                    count,
                    total + wc * load_masked(rc, i, count) + wj * load_masked(rj, i, count),
                )
            pending_count = count = 0
        a, b, c = j, a, b
    for _ in range(pending_count):
        add_scaled(target, weights[a], rows[a], count)
        a, b = b, c
    return products

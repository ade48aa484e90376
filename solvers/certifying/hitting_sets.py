"""The lower bound of a minimum reason, as counterexamples and a hitting-set proof tree."""

from collections.abc import Callable
from typing import Any

from ...certificates.hitting_sets import list_children
from ...runtime.clock import Deadline


def prove_hitting_set_bound(
    family: list[int], min_size: int, find_member: Callable[[int], int], deadline: Deadline
) -> list[Any]:
    """Return the steps for `check_hitting_set_bound`, extending the bit masks `family` lazily.

    `find_member(selected)` returns a set disjoint from `selected`. It is called only when
    `selected` has fewer than `min_size` elements and meets every member.
    """
    steps: list[Any] = []
    stack = [(0, 0, list[int](), 0)]
    while stack:
        deadline.raise_if_expired()
        selected, excluded, candidates, known_count = stack.pop()
        required_count = min_size - selected.bit_count()
        candidates = [*candidates, *range(known_count, len(family))]
        candidates = [index for index in candidates if not family[index] & selected]
        if required_count > 0 and not candidates:
            family.append(find_member(selected))
            candidates = [len(family) - 1]
        candidates.sort(key=lambda index: (family[index] & ~excluded).bit_count())
        disjoint, union = list[int](), 0
        for index in candidates:
            if len(disjoint) < required_count and not family[index] & ~excluded & union:
                disjoint.append(index)
                union |= family[index] & ~excluded
        if len(disjoint) >= required_count:
            steps.append(["disjoint", disjoint])
            continue
        steps.append(["branch", candidates[:1]])
        children = list_children(selected, excluded, family[candidates[0]] & ~excluded)
        stack += [(*child, candidates, len(family)) for child in reversed(children)]
    return steps

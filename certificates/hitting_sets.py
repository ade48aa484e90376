"""Checks that every set which meets all of a family's members has at least a given size."""

from collections.abc import Sequence
from typing import Any

from .validation import parse_indices, parse_list, require


def check_hitting_set_bound(family: Sequence[int], min_size: int, steps: Any) -> None:
    """Check a preorder tree over the bit masks `family`.

    A node has selected and excluded elements. The step `["branch", [i]]` names a member that no
    selected element meets, and has one child for each of its remaining elements in ascending
    order, which selects that element and excludes the earlier ones. The step `["disjoint", [...]]`
    names enough such members, disjoint in their remaining elements, to reach `min_size`.
    """
    stack = [(0, 0)]
    for index, step in enumerate(parse_list(steps, "hitting-set tree")):
        name = f"hitting-set step {index}"
        require(stack, f"{name} follows the end of the tree")
        (selected, excluded), (kind, indices) = stack.pop(), parse_list(step, name, 2)
        members = [family[i] for i in parse_indices(indices, name, len(family)).tolist()]
        require(not any(member & selected for member in members), f"{name}: a set is already met")
        members = [member & ~excluded for member in members]
        if kind == "branch" and len(members) == 1:
            stack += reversed(list_children(selected, excluded, members[0]))
            continue
        require(kind == "disjoint", f"{name} is unknown")
        union = 0
        for member in members:
            require(not union & member, f"{name}: the sets overlap")
            union |= member
        require(selected.bit_count() + len(members) >= min_size, f"{name}: too few sets")
    require(not stack, f"the hitting-set tree leaves {len(stack)} nodes open")


def list_children(selected: int, excluded: int, member: int) -> list[tuple[int, int]]:
    children = []
    while member:
        element = member & -member
        children.append((selected | element, excluded))
        member, excluded = member ^ element, excluded | element
    return children

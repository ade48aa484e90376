"""Reductions from covering problems to minimum changes and minimum reasons."""

from collections.abc import Iterable
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from ...errors import InputError
from ...models.native.diagram import DecisionDiagram
from ..results import Change, Check, Reason
from . import checks
from .circuits import Circuit, cnf_network
from .problem import Problem


def vertex_cover(n: int, edges: Iterable[Iterable[int]]) -> Problem[set[int]]:
    """The network accepts exactly the covers, so they are the changes of the empty set.

    Without edges it is constant and has no change, which decodes to the empty cover.
    """
    distinct = {
        (min(edge), max(edge))
        for edge in checks.validate_pairs(edges, "edge", checks.validate_size(n))
    }
    network = cnf_network(n, [{u + 1, v + 1} for u, v in sorted(distinct)])
    return Problem(network, "minimum_change", _get_features, [0] * n)


def hitting_set(n: int, sets: Iterable[Iterable[int]]) -> Problem[set[int]]:
    """A tree with a selector feature for each set, which a member can always replace."""
    family = [
        sorted(set(s))
        for s in checks.validate_integer_lists(sets, "set", 0, checks.validate_size(n) - 1)
    ]
    if [] in family:
        raise InputError(f"set {family.index([])} is empty, so nothing can hit it")
    tree = _build_guarded_chains(n + len(family), list(enumerate(family, start=n)))
    representatives = [*range(n), *(members[0] for members in family)]
    return Problem(
        tree, "minimum_reason", partial(_replace_selectors, representatives), [1] * tree.n_features
    )


def dominating_set(n: int, arcs: Iterable[Iterable[int]]) -> Problem[set[int]]:
    """Each vertex must be chosen, or have an arc from one that is.

    In a DAG the tree's reasons are the dominating sets. Any other graph goes through `hitting_set`.
    """
    sources: dict[int, set[int]] = {vertex: set() for vertex in range(checks.validate_size(n))}
    for tail, head in checks.validate_pairs(arcs, "arc", n):
        sources[head] |= {tail} - {head}
    try:
        order = list(TopologicalSorter(sources).static_order())
    except CycleError:
        return hitting_set(n, [{vertex, *tails} for vertex, tails in sources.items()])
    tree = _build_guarded_chains(
        n, [(vertex, sorted(sources[vertex])) for vertex in reversed(order)]
    )
    return Problem(tree, "minimum_reason", _get_features, [1] * n)


def majority_circuit(n: int, gates: Iterable[Iterable[int]], k: int) -> Problem[set[int] | None]:
    """Find exactly `k` inputs that make the last gate 1, or `None`.

    A gate lists its wires: the inputs are 0 to `n - 1`, and gate `j` is wire `n + j`. It is 1 if
    more than half of them are. The circuit is monotone, so a smaller change can be filled up.
    """
    circuit, output = Circuit(n), None
    for index, gate in enumerate(checks.validate_collection(gates, "the gates")):
        [wires] = checks.validate_integer_lists([gate], "gate", 0, n + index - 1)
        output = circuit.majority(wire + 1 for wire in wires)
    if output is None:
        raise InputError("a majority circuit needs at least one gate")
    k = checks.validate_integer(k, "k")
    return Problem(circuit.network(output), "has_change", partial(_pad_to_size, n, k), [0] * n, k)


def _build_guarded_chains(n: int, chains: list[tuple[int, list[int]]]) -> DecisionDiagram:
    """Test the guards in turn. At the first that is 0, accept if one of its members is 1."""
    nodes: list[tuple[int, int | bool, int | bool]] = []
    rest: int | bool = True
    for guard, members in reversed(chains):
        chain: int | bool = False
        for member in reversed(members):
            nodes.append((member, chain, True))
            chain = len(nodes) - 1
        nodes.append((guard, chain, rest))
        rest = len(nodes) - 1
    return DecisionDiagram(n, dict(enumerate(nodes)), rest)


def _get_features(result: Change | Reason) -> set[int]:
    return {feature for feature in result.features if isinstance(feature, int)}


def _replace_selectors(representatives: list[int], result: Reason) -> set[int]:
    return {representatives[feature] for feature in _get_features(result)}


def _pad_to_size(n: int, k: int, result: Check | Change) -> set[int] | None:
    row = result.witness if isinstance(result, Check) else result.instance
    if row is None or k > n or sum(row) > k:
        return None
    ones_first = sorted(range(n), key=lambda i: -row[i])
    return set(islice(ones_first, k))

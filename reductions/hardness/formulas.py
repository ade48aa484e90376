"""Problems about CNF and DNF formulas, as queries on networks."""

from collections.abc import Iterable
from functools import partial

from ...errors import InputError
from ..results import Check, Reason
from . import checks
from .circuits import Circuit, cnf_network, dnf_network
from .problem import Problem, get_count_value

type Formula = Iterable[Iterable[int]]


def tautology(n: int, terms: Formula) -> Problem[bool]:
    """Is the DNF always true? A last, fresh feature makes the instance's class 1 either way.

    A counterexample without that feature falsifies the DNF.
    """
    n = checks.validate_size(n)
    network = dnf_network(n + 1, [*checks.validate_literals(terms, "term", n), [n + 1]])
    return Problem(network, "check_reason", bool, [0] * n + [1])


def unsatisfiable(n: int, clauses: Formula) -> Problem[bool]:
    """Is the CNF always false? A counterexample without its last feature satisfies it."""
    n = checks.validate_size(n)
    network = cnf_network(n + 1, [*checks.validate_literals(clauses, "clause", n), [n + 1]])
    return Problem(network, "check_reason", bool, [0] * (n + 1))


def count_models(n: int, clauses: Formula) -> Problem[int]:
    return Problem(cnf_network(n, clauses), "count", get_count_value)


def shortest_implicant_core(n: int, terms: Formula, k: int) -> Problem[set[int] | None]:
    """Find at most `k` literals of the last term that imply the DNF, or `None`.

    Each other variable becomes the OR of `k + 1` copies, which no reason that small can hold.
    """
    dnf, k = (
        checks.validate_literals(terms, "term", checks.validate_size(n)),
        checks.validate_integer(k, "k"),
    )
    if not dnf:
        raise InputError("the DNF needs a last term, whose literals the core is taken from")
    last_term = list(dict.fromkeys(dnf[-1]))
    wire = {abs(literal): index for index, literal in enumerate(last_term, start=1)}
    if len(wire) < len(last_term):
        raise InputError(f"the last term, {dnf[-1]}, holds a literal and its negation")
    outside = sorted({abs(literal) for term in dnf for literal in term} - wire.keys())
    copies = min(k, len(last_term)) + 1
    circuit = Circuit(len(last_term) + copies * len(outside))
    for index, variable in enumerate(outside):
        first_wire = len(last_term) + index * copies + 1
        wire[variable] = circuit.any_of(range(first_wire, first_wire + copies))
    gates = [circuit.all_of(wire[v] if v > 0 else -wire[-v] for v in term) for term in dnf]
    instance = [int(literal > 0) for literal in last_term] + [0] * (circuit.n - len(last_term))
    network = circuit.network(circuit.any_of(gates))
    return Problem(
        network, "has_reason", partial(_decode_implicant_core, last_term, k), instance, copies - 1
    )


def _decode_implicant_core(term: list[int], k: int, result: Check | Reason) -> set[int] | None:
    features = result.witness if isinstance(result, Check) else result.features
    if features is None or len(features) > k:
        return None
    return {literal for feature, literal in enumerate(term) if feature in features}

"""Bounds on every node for a batch of input boxes: intervals, affine forms and CROWN.

Each node has an error term for the runtime's rounding and for that of these passes.
Back-substitution multiplies it by the node's coefficient, so it does not grow with the product of
the layers' norms. NaN stands for an unknown bound, and never proves anything.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...models.exact import ROUNDOFF, UNDERFLOW
from ...models.graph.graph import AffineNode, NonlinearNode, add_to_total
from ...models.graph.nonlinearities import Nonlinearity, Relaxation
from ...runtime.arrays import Ints
from ...runtime.clock import Deadline
from ...runtime.tensors import Array, create_zeros, get_namespace, to_numpy
from .device_graph import DeviceGraph

MAX_CHUNK_ELEMENTS = 2**22
"""The size of the coefficients that one backward pass holds for a node."""
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)

type Minimizer = Callable[[Array], Array]
"""Maps coefficients of shape (input, row, box) to each row's minimum over each input set."""


def compute_magnitude(lower: Array, upper: Array) -> Array:
    return get_namespace(lower).maximum(-lower, upper)


@dataclass(frozen=True, eq=False)
class LinearEnclosure:
    """A nonlinear node as `(slopes * arguments).sum(0) + offset`, to within `radius`."""

    slopes: Array
    offset: Array
    radius: Array


class NonlinearBounds:
    """The relaxation of one nonlinear node over its arguments' bounds, with rounding errors."""

    def __init__(
        self, graph: DeviceGraph, function: Nonlinearity, lower: Array, upper: Array
    ) -> None:
        self.lower, self.upper, self._rate = lower, upper, graph.float64_rate
        self.relaxation: Relaxation = function.relax(lower, upper)
        least, greatest = function.bound_interval(lower, upper)
        magnitude = compute_magnitude(least, greatest)
        self.error = function.bound_rounding_error(magnitude, graph.roundoff + ROUNDOFF)
        self.interval = least - self.error, greatest + self.error
        self.error = self.error + self._rate * magnitude

    def select_planes(self, alpha: Array) -> list[tuple[Array, Array]]:
        """Return (slopes, intercept) of the lower and upper bounds, both rounded outward."""
        everywhere = get_namespace(alpha).ones_like(alpha) > 0
        magnitude, planes = compute_magnitude(self.lower, self.upper), []
        for sign, is_lower in ((-1, everywhere), (1, ~everywhere)):
            slopes, intercept = self.relaxation.select_bound(is_lower, alpha)
            error = self.error + self._rate * ((abs(slopes) * magnitude).sum(0) + abs(intercept))
            planes.append((slopes, intercept + sign * error))
        return planes

    def build_enclosure(self) -> LinearEnclosure:
        (below, least), (above, greatest) = self.select_planes(self.relaxation.parallel_alpha)
        tilt = (above - below) / 2
        center, radius = (self.upper + self.lower) / 2, (self.upper - self.lower) / 2
        half_gap = (greatest - least) / 2 + (tilt * center + abs(tilt) * radius).sum(0)
        return LinearEnclosure(below + tilt, (greatest + least) / 2, half_gap)


class GraphBounds:
    """Node bounds of shape (size, box). Nodes are added in order by `propagate_node`.

    With `generator_count > 0`, each node also gets an affine form in that many of the widest inputs
    of each box, which is much tighter than intervals when few inputs vary.
    """

    def __init__(
        self, graph: DeviceGraph, lower: Array, upper: Array, generator_count: int = 0
    ) -> None:
        self.graph, self.input_box = graph, (lower, upper)
        error = (graph.roundoff + graph.float64_rate) * compute_magnitude(lower, upper)
        error = error + (_FLOAT32_TINY if graph.roundoff else 0.0) * (error > 0)
        self.lower, self.upper, self.errors = [lower - error], [upper + error], {0: error}
        self.nonlinear: dict[int, NonlinearBounds] = {}
        self._planes: dict[int, list[tuple[Array, Array]]] = {}
        self._forms: list[tuple[Array, Array]] = []
        """Per node: the center and generators, of shape (size, 1 + count, box), and a remainder."""
        if generator_count:
            radius = (upper - lower) / 2
            xp = get_namespace(lower)
            widest = xp.argsort(-radius, 0)[:generator_count]
            is_generator = xp.arange(len(lower), device=lower.device)[:, None, None] == widest
            generators = is_generator * radius[:, None]
            form = xp.concatenate([(upper + lower)[:, None] / 2, generators], 1)
            self._forms.append((form, radius - generators.sum(1) + error))

    def propagate_node(self, index: int) -> None:
        """Compute the bounds of node `index` from those of its sources."""
        node = self.graph.double.nodes[index]
        if isinstance(node, AffineNode):
            lower, upper = self._propagate_affine(index, node)
        else:
            assert isinstance(node, NonlinearNode)
            lower, upper = self._propagate_nonlinear(index, node)
        self.lower.append(lower)
        self.upper.append(upper)
        if self._forms:
            form, remainder = self._forms[index]
            radius = abs(form[:, 1:]).sum(1) + remainder
            radius = radius + self.graph.float64_rate * (radius + abs(form[:, 0]))
            self.tighten(index, slice(None), form[:, 0] - radius, form[:, 0] + radius)

    def tighten(self, index: int, rows: Ints | slice, lower: Array, upper: Array) -> None:
        xp = get_namespace(lower)
        self.lower[index][rows] = xp.fmax(self.lower[index][rows], lower)
        self.upper[index][rows] = xp.fmin(self.upper[index][rows], upper)

    def find_unstable_rows(self, node: NonlinearNode) -> Ints:
        """Return the rows of the node's source on which it may be nonlinear in some box."""
        lower, upper = (node.split_arguments(b[node.source]) for b in (self.lower, self.upper))
        return np.flatnonzero(to_numpy(node.function.mark_unstable(lower, upper).any(-1)))

    def apply_absolute(self, index: int, values: dict[int, Array]) -> Array:
        """Apply the absolute values of an affine node's weights to `values` of its sources."""
        node = self.graph.absolute.nodes[index]
        assert isinstance(node, AffineNode)
        return node.apply_terms(values, next(iter(values.values()), self.lower[0]))

    def backsubstitute_rows(self, index: int, coefficients: Array) -> tuple[Array, Array]:
        """Bound `coefficients * node` from below by CROWN, for the shape (size, row, box).

        Return the coefficients of the inputs, and constants of shape (row, box).
        """
        nodes, batch_shape = self.graph.double.nodes, coefficients.shape[1:]
        pending, constant = {index: coefficients}, create_zeros(batch_shape, coefficients)
        for current in range(index, 0, -1):
            if (factors := pending.pop(current, None)) is None:
                continue
            node = nodes[current]
            if isinstance(node, AffineNode):
                flat = factors.reshape(node.size, -1)
                constant += (node.bias @ flat).reshape(batch_shape)
                constant -= _sum_products(abs(factors), self.errors[current])
                for source, linear_map in node.terms:
                    pulled = linear_map.apply_transpose(flat)
                    add_to_total(pending, source, pulled.reshape(-1, *batch_shape))
            elif isinstance(node, NonlinearNode):
                (below, least), (above, greatest) = self._get_planes(current)
                positive, negative = factors.clip(0, None), factors.clip(None, 0)
                constant += _sum_products(positive, least) + _sum_products(negative, greatest)
                pulled = positive * below[:, :, None] + negative * above[:, :, None]
                add_to_total(pending, node.source, pulled.reshape(-1, *batch_shape))
        if (factors := pending.get(0)) is None:
            factors = create_zeros((nodes[0].size, *batch_shape), coefficients)
        return factors, constant - _sum_products(abs(factors), self.errors[0])

    def minimize_over_box(self, coefficients: Array) -> Array:
        lower, upper = self.input_box
        center, radius = (upper + lower) / 2, (upper - lower) / 2
        return _sum_products(coefficients, center) - _sum_products(abs(coefficients), radius)

    def propagate_all(self, max_rows: int, minimize: Minimizer | None, deadline: Deadline) -> None:
        """Bound all nodes, with CROWN on each one that has at most `max_rows` unstable rows."""
        for index, node in enumerate(self.graph.double.nodes[1:], 1):
            deadline.raise_if_expired()
            if isinstance(node, NonlinearNode) and max_rows:
                rows = self.find_unstable_rows(node)
                is_exact = minimize is None and not self.nonlinear
                if len(rows) <= max_rows and not is_exact:
                    self._tighten_rows(node.source, rows, minimize, deadline)
            self.propagate_node(index)

    def _tighten_rows(
        self, index: int, rows: Ints, minimize: Minimizer | None, deadline: Deadline
    ) -> None:
        size, box_count = self.lower[index].shape
        widest = max(len(bound) for bound in self.lower)
        chunk_size = max(MAX_CHUNK_ELEMENTS // (2 * widest * box_count), 1)
        for start in range(0, len(rows), chunk_size):
            deadline.raise_if_expired()
            chunk = rows[start : start + chunk_size]
            coefficients = create_zeros((size, 2 * len(chunk), box_count), self.lower[index])
            coefficients[chunk, np.arange(len(chunk))] = 1
            coefficients[chunk, np.arange(len(chunk)) + len(chunk)] = -1
            factors, constant = self.backsubstitute_rows(index, coefficients)
            bound = constant + (minimize or self.minimize_over_box)(factors)
            self.tighten(index, chunk, bound[: len(chunk)], -bound[len(chunk) :])

    def _get_planes(self, index: int) -> list[tuple[Array, Array]]:
        if index not in self._planes:
            bounds = self.nonlinear[index]
            self._planes[index] = bounds.select_planes(bounds.relaxation.initial_alpha)
        return self._planes[index]

    @cached_property
    def _input_operands(self) -> tuple[Array, Array]:
        return self._stack_operands(0)

    def _stack_operands(self, index: int) -> tuple[Array, Array]:
        """Return (center, affine form) for the weights, and (radius, magnitude, remainder) for
        their absolute values, each side by side.
        """
        lower, upper = self.lower[index], self.upper[index]
        signed = [(upper + lower) / 2]
        unsigned = [(upper - lower) / 2, compute_magnitude(lower, upper)]
        if self._forms:
            form, remainder = self._forms[index]
            signed.append(form.reshape(len(form), -1))
            unsigned.append(remainder + self.graph.float64_rate * (abs(form).sum(1) + remainder))
        xp = get_namespace(lower)
        return xp.concatenate(signed, 1), xp.concatenate(unsigned, 1)

    def _propagate_affine(self, index: int, node: AffineNode) -> tuple[Array, Array]:
        graph, like = self.graph, self.lower[0]
        box_count, signed, unsigned = like.shape[1], {}, {}
        for source in node.sources:
            operands = self._stack_operands(source) if source else self._input_operands
            signed[source], unsigned[source] = operands
        column_count = 1 + (self._forms[0][0].shape[1] if self._forms else 0)
        if node.terms:
            values = node.apply_terms(signed, like).reshape(node.size, column_count, box_count)
            sums = self.apply_absolute(index, unsigned).reshape(node.size, -1, box_count)
        else:
            values = create_zeros((node.size, column_count, box_count), like)
            sums = create_zeros((node.size, 3, box_count), like)
        values[:, :2] += node.bias[:, None, None]
        mass = sums[:, 1] + graph.absolute.nodes[index].bias[:, None]  # type: ignore[union-attr]
        underflow = _FLOAT32_TINY * graph.host.nodes[index].operation_count  # type: ignore[union-attr]
        error = graph.get_error_rate(index) * mass + (underflow if graph.roundoff else UNDERFLOW)
        self.errors[index] = error
        if self._forms:
            self._forms.append((values[:, 1:], sums[:, 2] + error))
        radius = sums[:, 0] + error
        return values[:, 0] - radius, values[:, 0] + radius

    def _propagate_nonlinear(self, index: int, node: NonlinearNode) -> tuple[Array, Array]:
        lower, upper = (node.split_arguments(b[node.source]) for b in (self.lower, self.upper))
        bounds = self.nonlinear[index] = NonlinearBounds(self.graph, node.function, lower, upper)
        if self._forms:
            enclosure, (form, remainder) = bounds.build_enclosure(), self._forms[node.source]
            remainder = remainder + self.graph.float64_rate * (abs(form).sum(1) + remainder)
            form = form.reshape(-1, node.size, *form.shape[1:])
            form = (enclosure.slopes[:, :, None] * form).sum(0)
            form[:, 0] += enclosure.offset
            remainder = (abs(enclosure.slopes) * node.split_arguments(remainder)).sum(0)
            self._forms.append((form, remainder + enclosure.radius))
        return bounds.interval


def _sum_products(coefficients: Array, values: Array) -> Array:
    """Contract (size, row, box) with (size, box) over the first axis."""
    if values.shape[1] == 1:
        return (values[:, 0] @ coefficients[:, :, 0])[:, None]
    return get_namespace(values).einsum("nrb,nb->rb", coefficients, values)

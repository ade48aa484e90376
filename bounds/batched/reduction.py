"""Compiles a graph for one box into the reduced program.

Node by node, the rows that intervals leave unstable are back-substituted through the linear parts
of all earlier neurons: first in float32, which shows most of them stable, and then in float64.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...models.graph.convolution import ConvolutionMap
from ...models.graph.graph import AffineNode, NonlinearNode
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ...runtime.tensors import Array, to_numpy
from .device_graph import DeviceGraph, count_consumers
from .dual import DualSolver, round_outward
from .program import AffineRows, NeuronStage, ReducedProgram
from .propagation import GraphBounds, LinearEnclosure, compute_magnitude
from .sparse_rows import RestrictedMap, SparseRows, sort_by_locality

MAX_PROGRAM_ROWS = 6000
MAX_PROGRAM_WEIGHTS = 2**26
"""Past either limit, the neurons with the smallest residuals become error terms."""
MAX_GENERATORS = 16
_ALPHA_STEP = 0.5
_CPU_CHUNK, _GPU_CHUNK, _MAX_CHUNK_ELEMENTS = 256, 4096, 2**27
_MIN_FILTER_ROWS = 128
_FLOAT32_ROUNDOFF = 2.0**-23


class Reduction:
    """The reduced program of `graph` on the box from `lower` to `upper`.

    With `slope_steps > 0`, α-CROWN tightens each unstable row. `previous`, a reduction for a box
    that contains this one, supplies bounds to start from.
    """

    def __init__(
        self,
        graph: DeviceGraph,
        lower: Floats,
        upper: Floats,
        deadline: Deadline,
        slope_steps: int = 0,
        previous: Reduction | None = None,
    ) -> None:
        self.graph, self._deadline, self._slope_steps = graph, deadline, slope_steps
        self.is_truncated = False
        """Whether a size limit turned unstable neurons into error terms."""
        self._has_filter = previous is None
        convert, free_inputs = graph.backend.convert, np.flatnonzero(lower < upper)
        generator_count = len(free_inputs) if len(free_inputs) <= MAX_GENERATORS else 0
        box = convert(lower[:, None]), convert(upper[:, None])
        self.bounds = GraphBounds(graph, *box, generator_count)
        center = lower / 2 + upper / 2
        radius = np.maximum(upper - center, center - lower)
        self._radii = convert(radius[free_inputs, None])
        self.program = ReducedProgram(center, free_inputs, self._radii)
        self._references = [convert(center[:, None])]
        """Each node's value where all variables are 0."""
        input_error = (
            self.bounds.errors[0] * convert((lower < upper) | (graph.roundoff > 0))[:, None]
        )
        self._errors = {0: input_error}
        self._spreads = {0: input_error + convert(radius[:, None])}
        """For the float32 pass: the error terms of both passes, plus the variables' radii."""
        self._variables = {0: _number_variables(len(center), free_inputs, 0)}
        self._slopes: dict[int, Array] = {}
        self._moving_rows: dict[int, Bools] = {}
        self._column_masks = {0: to_numpy(self._spreads[0][:, 0] != 0)}
        self._row_masks: dict[int, Bools] = {}
        self._maps: dict[int, list[RestrictedMap]] = {}
        self._consumer_counts = count_consumers(graph.host)
        self._largest_size = max(node.size for node in graph.host.nodes)
        for index, node in enumerate(graph.double.nodes[1:], 1):
            deadline.raise_if_expired()
            if isinstance(node, NonlinearNode):
                self._add_nonlinear_node(index, node)
            elif isinstance(node, AffineNode):
                self._add_affine_node(index, node)
            if previous is not None:
                known = previous.bounds
                self.bounds.tighten(index, slice(None), known.lower[index], known.upper[index])

    def reduce_outputs(self, weights: Floats, offsets: Floats) -> tuple[AffineRows, Array]:
        """Return `weights @ outputs + offsets` over the program's variables, and its `row_mass`."""
        backend, index = self.graph.backend, len(self.graph.host.nodes) - 1
        used = np.flatnonzero(weights.any(0))
        outputs = self._reduce_rows(index, used if len(used) else np.zeros(1, np.int64))
        factors = backend.convert(weights[:, used if len(used) else [0]])
        bias = backend.convert(offsets[:, None])
        mass = abs(factors) @ self._compute_mass(outputs) + abs(bias)
        error = abs(factors) @ outputs.error + self.graph.float64_rate * mass
        return AffineRows(factors @ outputs.weights, factors @ outputs.bias + bias, error), mass

    def _add_affine_node(self, index: int, node: AffineNode) -> None:
        graph, bounds, xp = self.graph, self.bounds, self.graph.backend.namespace
        bounds.propagate_node(index)
        self._references.append(
            node.apply_terms(self._references, bounds.lower[0]) + node.bias[:, None]
        )
        sizes = {
            source: xp.concatenate([abs(self._references[source]), self._get_deviation(source)], 1)
            for source in node.sources
        }
        sums = bounds.apply_absolute(index, sizes)
        self._errors[index] = bounds.errors[index] + graph.float64_rate * sums.sum(1)[:, None]
        host_node = graph.host.nodes[index]
        assert isinstance(host_node, AffineNode)
        fan_out = max((term.linear_map.fan_out for term in host_node.terms), default=0)
        rate = (fan_out + len(graph.host.nodes)) * _FLOAT32_ROUNDOFF
        self._spreads[index] = self._errors[index] + rate * sums[:, -1:]

    def _add_nonlinear_node(self, index: int, node: NonlinearNode) -> None:
        rows, reduced = self._bound_arguments(node)
        self.bounds.propagate_node(index)
        enclosure = self.bounds.nonlinear[index].build_enclosure()
        linear_terms = enclosure.slopes * node.split_arguments(self._references[node.source])
        self._references.append(linear_terms.sum(0) + enclosure.offset)
        deviation = node.split_arguments(self._get_deviation(node.source))
        scale = (abs(enclosure.slopes) * deviation).sum(0)
        rounding = self.graph.float64_rate * (scale + abs(linear_terms).sum(0))
        self._errors[index] = enclosure.radius + rounding
        single_rate = len(self.graph.host.nodes) * _FLOAT32_ROUNDOFF
        self._spreads[index] = self._errors[index] + single_rate * scale
        self._slopes[index] = enclosure.slopes.reshape(-1, 1)
        self._moving_rows[index] = to_numpy(self._slopes[index][:, 0] != 0)
        has_slope = self._moving_rows[index].reshape(-1, node.size).any(0)
        self._column_masks[index] = has_slope | to_numpy(self._errors[index][:, 0] != 0)
        self._restrict_rows(node.source, np.flatnonzero(self._moving_rows[index]))
        neurons = self._choose_neurons(index, node, rows, enclosure.radius)
        if reduced is not None and len(neurons):
            slots = _number_variables(node.function.arity * node.size, rows, 0)
            selected = reduced.select(slots[_get_argument_rows(node, neurons)])
            self._errors[index][neurons] = rounding[neurons]
            self._add_stage(index, node, neurons, selected, enclosure)

    def _bound_arguments(self, node: NonlinearNode) -> tuple[Ints, AffineRows | None]:
        """Tighten the node's source. Return the rows that may be unstable, and their forms."""
        bounds, source = self.bounds, node.source
        rows = self._sort_rows(source, bounds.find_unstable_rows(node))
        self._restrict_rows(source, rows)
        if self._has_filter and len(rows) >= _MIN_FILTER_ROWS and self.program.stages:
            self._filter_rows(source, rows)
            rows = self._sort_rows(source, bounds.find_unstable_rows(node))
        row_limit = MAX_PROGRAM_WEIGHTS // max(self.program.variable_count, 1)
        self.is_truncated |= len(rows) > row_limit
        if not len(rows := rows[:row_limit]):
            return rows, None
        reduced = self._reduce_rows(source, rows)
        radius = abs(reduced.weights) @ self._radii + reduced.error
        radius = radius + self.graph.float64_rate * (radius + abs(reduced.bias))
        bounds.tighten(source, rows, reduced.bias - radius, reduced.bias + radius)
        if self._slope_steps and self.program.stages:
            unstable = np.flatnonzero(np.isin(rows, bounds.find_unstable_rows(node)))
            self._optimize_bounds(source, rows[unstable], reduced.select(unstable))
        return rows, reduced

    def _choose_neurons(
        self, index: int, node: NonlinearNode, reduced_rows: Ints, radius: Array
    ) -> Ints:
        """Return the neurons that become variables: those whose residual exceeds rounding."""
        is_candidate = np.zeros(node.function.arity * node.size, bool)
        is_candidate[np.intersect1d(reduced_rows, self.bounds.find_unstable_rows(node))] = True
        bounds = self.bounds.nonlinear[index]
        magnitude = compute_magnitude(bounds.lower, bounds.upper).sum(0)
        noise = bounds.error + self.graph.float64_rate * magnitude
        is_significant = to_numpy((radius > 16 * noise) & (radius < np.inf))[:, 0]
        neurons = np.flatnonzero(is_candidate.reshape(-1, node.size).all(0) & is_significant)
        row_capacity = min(
            MAX_PROGRAM_ROWS - self.program.row_count,
            (MAX_PROGRAM_WEIGHTS - self.program.weight_count) // (len(self._radii) + 1),
        )
        largest = np.argsort(-to_numpy(radius)[neurons, 0])[: row_capacity // node.function.arity]
        self.is_truncated |= len(largest) < len(neurons)
        return np.sort(neurons[largest])

    def _add_stage(
        self,
        index: int,
        node: NonlinearNode,
        neurons: Ints,
        arguments: AffineRows,
        enclosure: LinearEnclosure,
    ) -> None:
        bounds, backend, rows = self.bounds, self.graph.backend, _get_argument_rows(node, neurons)
        lower, upper = bounds.lower[node.source][rows], bounds.upper[node.source][rows]
        stage = NeuronStage(
            arguments.weights,
            arguments.bias,
            arguments.error,
            node.function,
            enclosure.slopes[:, neurons],
            enclosure.offset[neurons],
            bounds.nonlinear[index].error[neurons],
            self._compute_mass(arguments),
            *round_outward(lower, upper, backend),
            self.program.row_count,
            self.program.neuron_count,
        )
        self._variables[index] = _number_variables(node.size, neurons, len(self._radii))
        self.program = replace(self.program, stages=(*self.program.stages, stage))
        self._radii = backend.namespace.concatenate([self._radii, enclosure.radius[neurons]])

    def _optimize_bounds(self, index: int, rows: Ints, reduced: AffineRows) -> None:
        backend = self.graph.backend
        xp, mass = backend.namespace, self._compute_mass(reduced)
        objective = AffineRows(
            xp.concatenate([reduced.weights, -reduced.weights]),
            xp.concatenate([reduced.bias, -reduced.bias]),
            xp.concatenate([reduced.error, reduced.error]),
        )
        solver = DualSolver(self.program, objective, xp.concatenate([mass, mass]), backend)
        for chunk in self._split_chunks(np.arange(len(rows)), 2):
            batch = solver.create_roots(np.concatenate([chunk, chunk + len(rows)])[None])
            solver.optimize(batch, self._slope_steps, _ALPHA_STEP, self._deadline)
            bound = solver.certify_bounds(batch)[:, None]
            self.bounds.tighten(index, rows[chunk], bound[: len(chunk)], -bound[len(chunk) :])

    def _filter_rows(self, index: int, rows: Ints) -> None:
        """Tighten `rows` by zonotope bounds in float32, whose rounding the spreads cover."""
        backend = self.graph.backend
        total_deviation = sum(self._get_deviation(i).sum() for i in range(index))
        for chunk in self._split_chunks(rows):
            radius = backend.convert(self._backsubstitute_rows(index, chunk, None))
            radius = radius * (1 + (self._largest_size + index) * _FLOAT32_ROUNDOFF)
            reference = self._references[index][chunk]
            radius = (
                radius + self.graph.float64_rate * abs(reference) + 1e-30 * (1 + total_deviation)
            )
            self.bounds.tighten(index, chunk, reference - radius, reference + radius)

    def _reduce_rows(self, index: int, rows: Ints) -> AffineRows:
        backend = self.graph.backend
        weights, errors = backend.create_zeros(len(rows), len(self._radii)), []
        for chunk in self._split_chunks(np.arange(len(rows))):
            target = weights[chunk[0] : chunk[-1] + 1]
            errors.append(self._backsubstitute_rows(index, rows[chunk], target))
        error = backend.namespace.concatenate(errors) * (1 + self.graph.float64_rate)
        return AffineRows(weights, self._references[index][rows], error)

    def _backsubstitute_rows(self, index: int, rows: Ints, weights: Array | None) -> Array:
        """Fill `weights` and return the rows' errors or, without it, return their radii."""
        # PyTorch stays in float64, since a process may have set its float32 products to TF32.
        graph, is_single = self.graph, weights is None and self.graph.backend.torch_device is None
        backend = graph.backend.single_precision if is_single else graph.backend
        nodes = (graph.single if is_single else graph.double).nodes
        terms = self._spreads if weights is None else self._errors
        pending = {index: SparseRows(rows, backend.convert(np.eye(len(rows), dtype=np.float32)))}
        total = backend.create_zeros(len(rows))
        while pending:
            current = max(pending)
            node, (indices, values) = nodes[current], pending.pop(current)
            total += backend.convert(terms[current][indices, 0]) @ abs(values)
            if weights is not None and current in self._variables:
                variables = self._variables[current][indices]
                slots = np.flatnonzero(variables >= 0)
                weights[:, variables[slots]] = values[slots].T
            results = []
            if isinstance(node, AffineNode):
                for term, restricted in zip(node.terms, self._get_maps(current), strict=True):
                    pulled = restricted.apply_transpose(
                        SparseRows(indices, values), term.linear_map
                    )
                    results.append((term.source, pulled))
            elif isinstance(node, NonlinearNode):
                arguments = _get_argument_rows(node, indices)
                slots = np.flatnonzero(self._moving_rows[current][arguments])
                if len(slots) != len(indices) or node.function.arity > 1:
                    arguments, values = arguments[slots], values[slots % len(indices)]
                slopes = backend.convert(self._slopes[current][arguments])
                results.append((node.source, SparseRows(arguments, values * slopes)))
            for source, pulled in results:
                if source in pending:
                    pending[source] = pending[source].add(pulled, nodes[source].size)
                elif len(pulled.indices):
                    pending[source] = pulled
        return total[:, None]

    def _get_maps(self, index: int) -> list[RestrictedMap]:
        if index not in self._maps:
            node = self.graph.host.nodes[index]
            assert isinstance(node, AffineNode)
            row_mask = self._row_masks.get(index, np.ones(node.size, bool))
            self._maps[index] = [
                RestrictedMap(m, row_mask, self._column_masks.get(i, np.ones(m.shape[1], bool)))
                for i, m in node.terms
            ]
        return self._maps[index]

    def _restrict_rows(self, index: int, rows: Ints) -> None:
        """Declare that only `rows` of a node get coefficients, if it has a single consumer."""
        if self._consumer_counts[index] == 1:
            self._row_masks[index] = _number_variables(len(self._references[index]), rows, 0) >= 0
            self._maps.pop(index, None)

    def _sort_rows(self, index: int, rows: Ints) -> Ints:
        node = self.graph.host.nodes[index]
        for _, linear_map in node.terms if isinstance(node, AffineNode) else ():
            if isinstance(linear_map, ConvolutionMap):
                return sort_by_locality(rows, linear_map.spatial_shapes[0])
        return rows

    def _split_chunks(self, rows: Ints, columns_per_row: int = 1) -> Iterator[Ints]:
        limit = _GPU_CHUNK if self.graph.backend.is_gpu else _CPU_CHUNK
        size = max(min(limit, _MAX_CHUNK_ELEMENTS // self._largest_size) // columns_per_row, 1)
        for start in range(0, len(rows), size):
            self._deadline.raise_if_expired()
            yield rows[start : start + size]

    def _get_deviation(self, index: int) -> Array:
        reference, bounds = self._references[index], self.bounds
        return compute_magnitude(bounds.lower[index] - reference, bounds.upper[index] - reference)

    def _compute_mass(self, rows: AffineRows) -> Array:
        return abs(rows.weights) @ self._radii + abs(rows.bias) + rows.error


def _get_argument_rows(node: NonlinearNode, neurons: Ints) -> Ints:
    return (np.arange(node.function.arity)[:, None] * node.size + neurons).ravel()


def _number_variables(size: int, members: Ints, first: int) -> Ints:
    """Return consecutive numbers from `first` at the indices `members`, and -1 elsewhere."""
    numbers = np.full(size, -1)
    numbers[members] = np.arange(first, first + len(members))
    return numbers

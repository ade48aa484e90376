"""Load a command's model and table, and build the Explainer from its options."""

import warnings
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..display.terminal import print_notice
from ..errors import InputError
from ..importers.files import load
from ..importers.frameworks import get_schema
from ..importers.tabular.values import format_values
from ..interface.explainer import Explainer
from ..models.features import Name
from .arguments import FeatureParser, parse_target
from .options import ActionOptions, ExplainerOptions, InputOptions

if TYPE_CHECKING:
    from .tables.table import TableFile


def load_model(path: Path, *, trust_pickle: bool) -> Any:
    """Load a model file, and print the first line of its library's first warning."""
    with warnings.catch_warnings(record=True) as caught:
        model = load(path, trust_pickle=trust_pickle)
    if caught:
        print_notice(f"{path}: {str(caught[0].message).partition('\n')[0]}")
    return model


class CommandInputs:
    def __init__(
        self, files: InputOptions, data: Path | None, extra_names: Sequence[str] = ()
    ) -> None:
        """`extra_names` are columns of `data` to read besides the model's."""
        if files.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be . or , and not {files.decimal!r}")
        self.model = load_model(files.model, trust_pickle=files.trust_pickle)
        self._files, self._data, self._schema = files, data, get_schema(self.model)
        self._extra_names = extra_names
        self.definitions: dict[str, Any] = {}
        self._columns: Sequence[Name] = self._schema.names or range(self._schema.n_features)
        if data is not None:
            self._columns = self.table.names
        self.features = FeatureParser(self._schema, self._columns)

    @cached_property
    def table(self) -> TableFile:
        assert self._data is not None
        return self.read_table(self._data, self._extra_names)

    def read_table(self, path: Path, extra_names: Sequence[str] = ()) -> TableFile:
        from .tables.table import TableFile

        return TableFile(path, self._schema, self._files, extra_names)

    def read_background(self, path: Path | None) -> Any:
        if path is None:
            return None
        table = self.table if path == self._data else self.read_table(path)
        for notice in () if path == self._data else table.get_notices():
            print_notice(f"{path}: {notice}")
        return table.frame

    def build_explainer(self, options: ExplainerOptions, **defaults: Any) -> Explainer:
        features = self.features
        domains = features.parse_domains(options.domain)
        self.definitions = {
            "threshold": options.threshold,
            "derived": features.parse_assignments(options.derived, "--derived") or None,
            "constraints": options.constraint or (),
        }
        groups = features.parse_groups(options.group)
        build = partial(
            Explainer,
            self.model,
            domains=domains,
            groups=groups,
            device=options.device,
            **self.definitions,
            **defaults,
        )
        if self._data is None:
            return build()
        explainer = self.table.build_from_frame(build)
        self.print_table_notices()
        space = explainer.space
        self.features = FeatureParser(self._schema, self._columns, space.names)
        exempt = {*domains, *(self._columns[column] for column in self._schema.unused_columns)}
        if constant := [n for n in space.get_names(~space.domain.free_mask) if n not in exempt]:
            print_notice(
                f"{format_values(constant)} cannot change, having one value in the table; "
                "give more rows, or --domain NAME=LOW..HIGH"
            )
        return explainer

    def print_table_notices(self) -> None:
        for notice in self.table.get_notices():
            print_notice(notice)

    def parse_actions(self, explainer: Explainer, actions: ActionOptions) -> dict[str, Any]:
        """Return the keyword arguments that all queries about changes share."""
        features = self.features
        return {
            "target": parse_target(explainer.classifier, actions.target),
            "frozen": features.parse_names(actions.frozen),
            "increase_only": features.parse_names(actions.increase_only),
            "decrease_only": features.parse_names(actions.decrease_only),
            "mutable": None if actions.mutable is None else features.parse_names(actions.mutable),
            "steps": features.parse_numbers(actions.step, "--step"),
            "max_change": features.parse_numbers(actions.max_change, "--max-change", _parse_move),
            "margin": actions.margin,
            "plausible": actions.plausible,
        }

    def parse_neighbourhood(
        self, explainer: Explainer, radius: list[str] | None, target: str | None
    ) -> dict[str, Any]:
        """Return `radius`, and `target` if given, for the queries about reasons and robustness."""
        options: dict[str, Any] = {"radius": self.features.parse_radius(radius)}
        if target is not None:
            options["target"] = parse_target(explainer.classifier, target)
        return options


def _parse_move(text: str) -> float | str:
    return text if text.rstrip().endswith("%") else float(text)

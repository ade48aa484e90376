"""The features on which a core structurally depends."""

import numpy as np

from ..runtime.arrays import Bools
from .classifier import Core
from .forest import Forest
from .network import Network


def get_relevant_features(core: Core) -> Bools:
    """Return a mask of the features that a node tests, or that have a column in use."""
    mask = np.zeros(core.cells.n_features, bool)
    if isinstance(core, Forest):
        mask[core.feature] = True
    elif not isinstance(core, Network):
        mask[:] = True
    else:
        used = core.read_column_mask
        mask[core.cells.feature[used[core.flag_column] | used[core.value_column]]] = True
    return mask

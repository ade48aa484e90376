"""The inverse links of scikit-learn's loss objects."""

from typing import Any

from ...errors import UnsupportedError
from ...models.link import IDENTITY, Link, make_affine, make_exp, make_sigmoid


def read_inverse_link(loss: Any, dtype: Any) -> Link:
    match type(loss.link).__name__:
        case "IdentityLink":
            return IDENTITY
        case "LogLink":
            return make_exp(dtype)
        case "LogitLink":
            return make_sigmoid(dtype)
        case "HalfLogitLink":
            return make_affine(2.0).compose(make_sigmoid(dtype))
        case name:
            raise UnsupportedError(f"the link {name} cannot be encoded exactly; use another loss")

"""The installed version of the package."""

from importlib.metadata import distributions


def get_version() -> str:
    return next(
        (distribution.version for distribution in distributions(name="sufficit")), "(not installed)"
    )

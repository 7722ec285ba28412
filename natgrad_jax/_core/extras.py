"""The check for a package that only one of the optional extras installs."""

import importlib.util


def require_extra(package: str, extra: str) -> None:
    """Raise an `ImportError` that names `extra` if `package` is missing. Imports nothing."""
    if importlib.util.find_spec(package) is None:
        raise ImportError(f'this feature needs {package}: pip install "natgrad_jax[{extra}]"')

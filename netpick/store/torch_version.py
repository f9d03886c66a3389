"""Reads the installed torch's version without importing torch."""

import functools
import re
import sys


@functools.cache
def get_torch_version() -> tuple[int, int] | None:
    """Return torch's major and minor version, or None if it is not installed."""
    version = getattr(sys.modules.get("torch"), "__version__", None)
    if version is None:
        import importlib.metadata  # slow to import

        try:
            version = importlib.metadata.version("torch")
        except importlib.metadata.PackageNotFoundError:
            return None
    match = re.match(r"(\d+)\.(\d+)", str(version))
    return (int(match[1]), int(match[2])) if match else None

"""Reads small text files, such as those in /proc and /sys."""

from pathlib import Path


def read_text_or_empty(path: Path, strip: str = "\ufeff \t\r\n") -> str:
    """Return the text of `path` without the surrounding `strip` characters, or "" if it is missing or unreadable."""
    try:
        return path.read_bytes().decode(errors="replace").strip(strip)
    except OSError:
        return ""

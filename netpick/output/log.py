"""netpick's log. It goes to the `netpick` logger, or to stderr if the program has not configured logging."""

import contextlib
import logging
import os
import sys
import time
import traceback

from netpick.model import Diagnosis
from netpick.model.text import escape_control_characters
from netpick.node_name import get_node_name
from netpick.variables import DEBUG_VARIABLE

_LOGGER_NAME = "netpick"
_is_debug_forced = False


def enable_debug() -> None:
    """Write this process's DEBUG messages to stderr, as NETPICK_DEBUG=1 does."""
    global _is_debug_forced
    _is_debug_forced = True


def debug(template: str, *args: object, exc_info: BaseException | None = None) -> None:
    """Log `template % args` at DEBUG, followed by the traceback of `exc_info`. Nothing is formatted if DEBUG is off."""
    is_forced = _is_debug_forced or os.environ.get(DEBUG_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")
    if not is_forced and _is_suppressed(_get_logger(), logging.DEBUG):
        return
    lines = [template % args if args else template]
    if exc_info:
        lines += "".join(traceback.format_exception(exc_info)).splitlines()
    prefix = f"netpick: debug: {time.time() % 1000:07.3f} {get_node_name()}[{os.getpid()}]"
    text = f"{prefix} " + "\n  ".join(map(escape_control_characters, lines))
    if is_forced:  # the program's handlers and levels could drop it
        _write_to_stderr(text)
    else:
        _emit(logging.DEBUG, text)


def info(line: str) -> None:
    _emit(logging.INFO, f"netpick: {escape_control_characters(line)}")


def warn(diagnosis: Diagnosis, prefix: str = "warning: ") -> None:
    _emit(logging.WARNING, diagnosis.format_text(prefix))


def _emit(level: int, text: str) -> None:
    logger = _get_logger()
    if _is_suppressed(logger, level):
        return
    if logger.hasHandlers():
        logger.handle(logger.makeRecord(_LOGGER_NAME, level, __file__, 0, "%s", (text,), None))
    else:
        _write_to_stderr(text)


def _write_to_stderr(text: str) -> None:
    if sys.stderr:
        with contextlib.suppress(OSError, ValueError):  # a closed stderr must not end the job
            sys.stderr.write(text + "\n")


def _get_logger() -> logging.Logger:
    """Return the program's `netpick` logger, or an unregistered one, so that netpick never changes logging's state."""
    registered = logging.root.manager.loggerDict.get(_LOGGER_NAME)
    if isinstance(registered, logging.Logger):
        return registered
    logger = logging.Logger(_LOGGER_NAME)
    logger.parent = logging.root
    return logger


def _is_suppressed(logger: logging.Logger, level: int) -> bool:
    """Return whether `logger` drops `level`. WARNING on the root logger is Python's default, and lets INFO through."""
    if logger.disabled or level <= logger.manager.disable:
        return True
    if logger.level:
        return level < logger.level
    inherited_level = logger.getEffectiveLevel()
    return level < (logging.INFO if inherited_level == logging.WARNING else inherited_level)

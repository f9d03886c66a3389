"""Where the summary line goes, for each way that programs set logging up."""

import io
import logging
import sys

import pytest

from netpick.errors import NetpickError, convert_internal_errors
from netpick.output import log


@pytest.fixture
def reset_logging(monkeypatch):
    """Logging as a new process has it. Call it inside the test, since pytest swaps streams and handlers until then."""

    def reset():
        root = logging.RootLogger(logging.WARNING)
        monkeypatch.setattr(logging, "root", root)
        monkeypatch.setattr(logging.Logger, "root", root)
        monkeypatch.setattr(logging.Logger, "manager", logging.Manager(root))
        monkeypatch.setattr(sys, "stderr", io.StringIO())
        return sys.stderr

    return reset


@pytest.mark.parametrize(
    ("configure_logging", "expected"),
    [
        (lambda: None, "netpick: on eth0\n"),
        (logging.basicConfig, "INFO:netpick:netpick: on eth0\n"),
        (lambda: logging.basicConfig(level=logging.INFO, format="%(message)s"), "netpick: on eth0\n"),
        (lambda: logging.basicConfig(level=logging.ERROR), ""),
        (lambda: logging.getLogger("netpick").setLevel(logging.WARNING), ""),
        (lambda: logging.getLogger("netpick").addHandler(logging.NullHandler()), ""),
        (lambda: logging.disable(logging.INFO), ""),
    ],
)
def test_the_summary_shows_unless_the_program_silenced_it(reset_logging, configure_logging, expected):
    stream = reset_logging()
    configure_logging()
    before = dict(logging.root.manager.loggerDict), list(logging.root.handlers)
    log.info("on eth0")
    assert stream.getvalue() == expected
    assert (logging.root.manager.loggerDict, logging.root.handlers) == before


@pytest.mark.parametrize(
    ("variable", "configure_logging", "is_logged"),
    [
        ("", lambda: None, False),
        ("0", lambda: logging.basicConfig(level=logging.INFO), False),
        ("", lambda: logging.basicConfig(level=logging.DEBUG), True),
        ("", lambda: logging.getLogger("netpick").setLevel(logging.DEBUG), True),
        (" 1\r", lambda: logging.basicConfig(level=logging.ERROR), True),
    ],
)
def test_an_internal_errors_traceback_is_logged_at_debug(
    reset_logging, monkeypatch, variable, configure_logging, is_logged
):
    monkeypatch.setenv("NETPICK_DEBUG", variable)
    stream = reset_logging()
    configure_logging()
    with pytest.raises(NetpickError, match="KeyError"), convert_internal_errors():
        raise KeyError("eth0")
    assert ("Traceback (most recent call last)" in stream.getvalue()) == is_logged

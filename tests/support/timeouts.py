"""Shortens the rendezvous' timeouts for tests that go through the public interface."""

from unittest import mock

from msgspec.structs import replace

from netpick.rendezvous import context


def override_timeouts(**timeouts):
    """Replace fields of the default RendezvousTimeouts for the rest of this process. Call it in a forked rank."""
    mock.patch.object(context, "DEFAULT_TIMEOUTS", replace(context.DEFAULT_TIMEOUTS, **timeouts)).start()

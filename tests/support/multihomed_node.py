"""A node with every kind of interface that the backends' selection rules distinguish."""

from netpick.model import Interface
from tests.support.nodes import make_node

INTERFACES = (
    Interface("lo", ("127.0.0.1", "::1"), index=1),
    Interface("v6", ("fd00::1", "fe80::1"), index=2),
    Interface("eth1", ("10.1.0.1", "10.9.0.1", "fd01::1"), index=3),
    Interface("eth1:1", ("10.8.0.1",), index=3),
    Interface("eth10", ("10.10.0.1",), index=4),
    Interface("eth2", ("10.2.0.1",), index=5, is_up=False),
    Interface("docker0", ("172.17.0.1",), index=6),
)


def make_multihomed_node(settings=None, name="n", **fields):
    """Return a node with `INTERFACES`, the backend variables in `settings`, and any other flat `fields`."""
    return make_node(name, INTERFACES, settings=settings or {}, **fields)


def format_addresses(endpoints):
    return " ".join(endpoint.address for endpoint in endpoints)

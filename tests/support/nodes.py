"""Builds `Node` values from flat field names, so that tests need not spell out the nested structs."""

from msgspec import Struct
from msgspec.structs import replace

from netpick.model import Node


def update_node(node, **fields):
    """Return `node` with `fields` replaced. A field may belong to a nested struct, as `usable_cores` does."""
    for part_name in node.__struct_fields__:
        part = getattr(node, part_name)
        if isinstance(part, Struct):
            changes = {name: fields.pop(name) for name in part.__struct_fields__ if name in fields}
            node = replace(node, **{part_name: replace(part, **changes)})
    return replace(node, **fields)


def make_node(name, interfaces=(), **fields):
    return update_node(Node(name, interfaces), **fields)

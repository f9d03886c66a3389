"""Converts a node's JSON object between its nested form and the flat form of `netpick-survey` version 1."""

from typing import Any

from msgspec import Struct, structs

from netpick.model.nodes import Node

type JsonObject = dict[str, Any]

# Maps the key of each nested struct in a Node to the keys in that struct.
_KEYS_BY_PART = {
    part.encode_name: part.default.__struct_encode_fields__
    for part in structs.fields(Node)
    if isinstance(part.default, Struct)
}


def flatten_node(node: JsonObject) -> JsonObject:
    """Return `node` with the keys of its nested structs moved to the top level."""
    flat = {key: value for key, value in node.items() if key not in _KEYS_BY_PART}
    return flat | {key: value for part in _KEYS_BY_PART for key, value in node[part].items()}


def nest_node(node: JsonObject) -> JsonObject:
    """Invert `flatten_node`. The moved keys also stay at the top level, where decoding ignores them."""
    return node | {part: {key: node[key] for key in keys if key in node} for part, keys in _KEYS_BY_PART.items()}

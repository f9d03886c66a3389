"""NCCL's RDMA rules, and the repairs that follow from probe results. No I/O.

- `rules`, `gid_rules` and `port_usage` predict the network, GIDs and ports that NCCL uses on one node.
- `topology` derives the links between nodes from those, and holds each link's probe result.
- `repairs` searches for working ports and GIDs, and `assessment` turns the result into variables and `diagnoses`.
- `report` builds the tables of `doctor` and `bench`.

Every rank imports `rules`, and only the leader needs the rest, so this module imports nothing.
"""

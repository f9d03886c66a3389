"""Measures connectivity and throughput over TCP. This package does I/O only, and makes no decisions.

`coordinator` runs on the leader. It translates what the selection still needs into the messages of `requests`, and
collects the replies. `agent` runs on every node and handles those messages: it opens the `listener`, and runs a
`connectivity_check` or a `throughput_test` against the other nodes' listeners.
"""

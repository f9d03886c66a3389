"""Observes a job that is already running, from the kernel's statistics of its TCP connections.

`observer` takes the readings, `connections` reduces them on each node, `assessment` interprets the merged result,
`findings` words its diagnoses, and `tables` formats it. Only `observer` does I/O.
"""

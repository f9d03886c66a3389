"""Checks netpick's RDMA decisions against the real NCCL, on simulated machines.

- machines.py describes the machines, and sysfs.py turns each into the files that both NCCL and netpick read.
- nccl_oracle.py asks NCCL which adapters it connects. verbs.c is a stub of libibverbs, so no data is transferred.
- sites.py cables machines together, and runs both netpick's check and NCCL on them.
- `python -m tests.support.adapters 0-299` compares the two on random pairs of machines with random faults.
- transfer.py sends real data through NCCL's IB transport, in the soft-RoCE guests.
"""

"""Runs NVIDIA's released NCCL without a GPU, on x86-64 Linux. get-nccl.sh downloads the libraries.

NCCL's own bootstrap, topology search and socket transport run. No GPU kernel does, so no data is reduced.

- library.py loads a release, and redirects its CUDA calls to the GPU stub in gpu.c.
- communicator.py runs ncclCommInitRank, and reports the interface of each channel.
- transport.py calls NCCL's socket transport, and ring.py sends verified data through it.
- job.py combines these into one rank of a job.
- bootstrap.py only queries the interface that NCCL listens on, which is much faster.

NCCL reads its settings once, and nothing here releases its resources, so run one job per process.
"""

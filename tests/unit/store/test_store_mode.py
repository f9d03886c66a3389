"""Which server hosts the rendezvous store."""

import pytest

from netpick.launch import detect_launch
from netpick.launch.spec import StoreMode
from netpick.launch.torchrun_settings import TorchrunSettings
from netpick.options import Options

MASTER = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
RANKS = {**MASTER, "RANK": "0", "WORLD_SIZE": "2"}
SLURM_STEP = {
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_NODELIST": "node[0-1]",
}


@pytest.mark.parametrize(
    ("environ", "options", "torchrun", "expected_mode"),
    [
        (RANKS, Options(), TorchrunSettings(), StoreMode.BUILTIN),
        (RANKS, Options(), None, StoreMode.RETAINABLE),
        (MASTER, Options(nnodes=2, node_rank=0), None, StoreMode.TEMPORARY),
        ({**MASTER, **SLURM_STEP, "WORLD_SIZE": "16"}, Options(), None, StoreMode.BUILTIN),
    ],
    ids=["command", "configure per rank", "configure per node, stated", "inferred tasks that spawn ranks"],
)
def test_store_mode(environ, options, torchrun, expected_mode):
    assert detect_launch(environ, options, torchrun).store_mode is expected_mode

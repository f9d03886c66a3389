"""The documented recipes for training frameworks, each run with the real framework on two hosts."""

import pytest

from tests.support.helpers import TRAINING_SCRIPT, TWO_HOST_CLUSTER, assert_trained_on, run_training_command
from tests.support.launchers import NETPICK_RUN, build_head_node_script, write_job_script

FRAMEWORKS_PACKAGE = "netpick's frameworks extra"
OFFLINE_ENV = {"HF_HUB_OFFLINE": 1}
# MULTI_GPU selects Accelerate's torchrun launcher, which is the one that multi-node users run.
ACCELERATE_CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_ip: node0
main_process_port: 29500
"""
ACCELERATE_SOURCE = """
import accelerate

accelerate.Accelerator(cpu=True)
training.print_report(training.measure_all_reduce())
"""
TRAINER_SOURCE = """
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

netpick.configure()
arguments = TrainingArguments("out", use_cpu=True, max_steps=1, save_strategy="no", report_to="none")
assert torch.distributed.is_initialized()  # which is why configure() must come first
Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 16).train()
training.print_report(training.measure_all_reduce())
"""
LIGHTNING_SOURCE = """
import lightning

class Model(lightning.LightningModule):
    def test_step(self, batch, index):
        training.print_report(training.measure_all_reduce())

netpick.configure({options})
trainer = lightning.Trainer(accelerator="cpu", devices={device_count}, num_nodes=2, strategy="ddp", logger=False)
trainer.test(Model(), [torch.zeros(1)])
"""


@pytest.mark.parametrize(
    "flags",
    ["--multi_gpu --num_processes 2 --num_machines {nnodes}", "--config_file config.yaml"],
    ids=["flags", "config-file"],
)
def test_accelerate(run_cluster, require_program, tmp_path, flags):
    require_program("accelerate", FRAMEWORKS_PACKAGE)
    (tmp_path / "config.yaml").write_text(ACCELERATE_CONFIG)
    script_path = write_job_script(tmp_path, ACCELERATE_SOURCE)
    command = f"""cd {tmp_path}; {NETPICK_RUN} accelerate launch {flags} --machine_rank {{node_rank}} \
        --main_process_ip {{master_addr}} --main_process_port {{master_port}} {script_path}"""
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command, env=OFFLINE_ENV), world_size=2)


def test_hugging_face_trainer(run_cluster, require_program, tmp_path):
    require_program("transformers", FRAMEWORKS_PACKAGE)
    script_path = write_job_script(tmp_path, TRAINER_SOURCE)
    command = f"cd {tmp_path}; torchrun --nnodes 2 --node-rank {{i}} --master-addr node0 {script_path}"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command, env=OFFLINE_ENV), world_size=2)


@pytest.mark.parametrize(
    ("assignments", "options", "device_count"),
    [
        ("", 'master="node0", nnodes=2', 1),
        ("MASTER_ADDR=node0 MASTER_PORT=29500 NODE_RANK={i} WORLD_SIZE=4", "", 2),
    ],
    ids=["no-node-rank", "lightning-variables"],
)
def test_lightning_with_its_own_launcher(run_cluster, require_program, tmp_path, assignments, options, device_count):
    require_program("fabric", FRAMEWORKS_PACKAGE)
    script_path = write_job_script(tmp_path, LIGHTNING_SOURCE.format(options=options, device_count=device_count))
    command = f"cd {tmp_path}; {assignments} python {script_path}"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command), world_size=2 * device_count)


@pytest.fixture
def deepspeed_command(require_program, tmp_path):
    """The start of a `deepspeed` command line, with a hostfile for two nodes."""
    require_program("deepspeed", FRAMEWORKS_PACKAGE)
    (tmp_path / "hosts").write_text("node0 slots=1\nnode1 slots=1\n")
    return f"deepspeed --hostfile {tmp_path}/hosts"


def test_deepspeed_on_each_node(run_cluster, deepspeed_command):
    flags = "--no_ssh --node_rank {node_rank} --master_addr {master_addr} --master_port {master_port}"
    command = f"{NETPICK_RUN} {deepspeed_command} {flags} {TRAINING_SCRIPT}"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command), world_size=2)


def test_deepspeed_through_pdsh(run_cluster, require_program, deepspeed_command, tmp_path):
    require_program("pdsh", "pdsh")
    command = build_head_node_script(tmp_path, f"cd {tmp_path}; {deepspeed_command} {TRAINING_SCRIPT} --configure")
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command), world_size=2)

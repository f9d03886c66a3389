"""The RDMA probe on real libibverbs. Two guests boot once and run every scenario, and the tests check the results.

After `configure()`, the real NCCL's IB transport sends a message over each adapter that the job still uses.
"""

import json
import shutil
import time
from dataclasses import dataclass

import pytest

from netpick.commands.doctor import reporting
from netpick.output import saving
from tests import support
from tests.support import guests, helpers
from tests.support.nccl import library
from tests.support.runner import TOOL_SEARCH_PATH

pytestmark = pytest.mark.xdist_group("guests")  # one worker runs all these tests, so that the guests boot once

# Shorten the retry rounds, and lengthen the worker timeout so that slow emulation is not reported as a hang.
PRELUDE = """
import json, os, pathlib, subprocess, sys, psutil, netpick
from netpick.rdma import prober
prober.LONG_TIMEOUT_S, prober.WORKER_TIMEOUT_S = 1.5, 90.0
"""
SHORT_NCCL_TIMEOUTS = {"NCCL_IB_TIMEOUT": 15, "NCCL_IB_MQP_RETRY_CNT": 0}  # NCCL and netpick both retry for 1 s
CONFIGURE = """
os.environ["NETPICK_SAVE"] = "/run/survey"
choice = netpick.configure(backend="nccl", interfaces="eth0")
assert not psutil.Process().children() and "ibverbs" not in sys.modules
survey = pathlib.Path("/run/survey").read_text() if os.environ["RANK"] == "0" else ""
print("RESULT", json.dumps([dict(choice.variables), choice.warnings, survey]))
"""
TRANSFER = """
from tests.support.adapters import transfer
os.environ.setdefault("NCCL_SOCKET_IFNAME", "eth0")
print("DEVICES", json.dumps(transfer.send_over_each_device(int(os.environ["RANK"]), int(os.environ["MASTER_PORT"]))))
"""
BLOCK_DEVICE_FILES = """
import ctypes
assert ctypes.CDLL(None).unshare(0x20000) == 0
subprocess.run("mount -t tmpfs none /dev/infiniband; cd /dev/infiniband; mkdir uverbs0 uverbs1 uverbs2", shell=True)
"""
BENCH = """
from netpick.model import codec
result = netpick.bench(interfaces="eth0", duration=0.05)
print("RESULT", codec.encode(result).decode())
"""


@dataclass
class JobResult:
    variables: list  # each node's RDMA variables
    warnings: str
    survey: str
    output: str  # node0's
    transfer_devices: list  # the devices on which each node's NCCL transferred data


def parse_result(output, label="RESULT"):
    assert output.exit_code == 0, output.text
    return json.loads(output.text.partition(label)[2].splitlines()[0])


def run_configure(cluster, node1_setup="", epilogue="", **environ):
    outputs = cluster.run_job(
        PRELUDE + CONFIGURE + epilogue, PRELUDE + node1_setup + CONFIGURE + epilogue, **SHORT_NCCL_TIMEOUTS, **environ
    )
    results = list(map(parse_result, outputs))
    variables = [
        {name: value for name, value in result.items() if name.startswith(("NCCL_IB", "NCCL_NET"))}
        for result, _, _ in results
    ]
    transfer_devices = [parse_result(output, "DEVICES") for output in outputs if epilogue]
    return JobResult(variables, "\n".join(results[0][1]), results[0][2], outputs[0].text, transfer_devices)


def run_without_netpick(cluster, **environ):
    """Run the transfer without netpick, and return the output of the guests on which it fails."""
    outputs = cluster.run_job(*[PRELUDE + TRANSFER] * 2, **SHORT_NCCL_TIMEOUTS, **environ)
    return "".join(output.text for output in outputs if output.exit_code)


def run_server_and_client(cluster, server, client):
    """Run the command `server` on node0 and the command `client` on node1."""
    server_program = f"import subprocess, sys; sys.exit(subprocess.call('timeout 60 {server}', shell=True))"
    client_command = f"for i in $(seq 50); do timeout 60 {client} 10.0.0.1 && exit; sleep 0.2; done; exit 1"
    return cluster.run_programs(
        server_program, f"import subprocess, sys; sys.exit(subprocess.call({client_command!r}, shell=True))"
    )


def run_healthy_fabric(cluster):
    """NCCL_IB_PKEY_VALUE must override NCCL_IB_PKEY, which is out of range here."""
    cluster.connect_cables("abc", "abc")
    return run_configure(
        cluster, epilogue=TRANSFER, NCCL_IB_PKEY=5, NCCL_IB_PKEY_VALUE="0x7fff", NETPICK_MIN_GBIT=0.0001
    )


def run_disconnected_adapter(cluster):
    cluster.connect_cables("abc", "ab-")
    return run_configure(cluster, epilogue=TRANSFER), run_without_netpick(cluster)


def run_different_ports(cluster):
    cluster.connect_cables("a--", "-a-")
    cluster.run_programs(
        "", "import os; os.system('ip addr del 10.2.0.2/24 dev eth2; ip addr add 10.1.0.22/24 dev eth2')"
    )
    return run_configure(cluster, epilogue=TRANSFER, NCCL_IB_HCA="^=mlx5_10")


def run_empty_gid(cluster):
    cluster.connect_cables("abc", "abc")
    job = run_configure(cluster, epilogue=TRANSFER, NCCL_IB_GID_INDEX=3)
    return job, run_without_netpick(cluster, NCCL_IB_GID_INDEX=3)


def run_small_switch_mtu(cluster):
    cluster.connect_cables("abc", "abc", mtu=1500)
    return run_configure(cluster, epilogue=TRANSFER, NCCL_IB_HCA="mlx5_0")


def run_unopenable_devices(cluster):
    cluster.connect_cables("abc", "abc")
    return run_configure(cluster, node1_setup=BLOCK_DEVICE_FILES)


def run_bench(cluster):
    cluster.connect_cables("a-c", "abc")
    outputs = cluster.run_job(*[PRELUDE + BENCH] * 2, NCCL_IB_HCA="=mlx5_0,mlx5_1", **SHORT_NCCL_TIMEOUTS)
    perftest_command = "ib_write_bw -d mlx5_0 -x 1 -s 1048576 -n 8 -F --report_gbits"
    perftest_output = run_server_and_client(cluster, perftest_command, perftest_command)[1].text
    return parse_result(outputs[0]), perftest_output


SCENARIOS = (
    run_healthy_fabric,
    run_disconnected_adapter,
    run_empty_gid,
    run_small_switch_mtu,
    run_unopenable_devices,
    run_bench,
    run_different_ports,  # last, since it changes an address
)


@pytest.fixture(scope="module")
def get_scenario_result():
    if reason := support.get_skip_reason():
        pytest.skip(reason)
    if reason := library.get_skip_reason():
        pytest.skip(reason)
    pytest.importorskip("ibverbs", exc_type=ImportError)  # the package raises ImportError without libibverbs
    if (
        not shutil.which("qemu-system-x86_64", path=TOOL_SEARCH_PATH)
        or not (guests.BOOT_FILES_DIRECTORY / "initramfs").exists()
    ):
        pytest.skip("run tests/support/get-kernel.sh")

    def run_scenarios(rank):
        cluster, scenario_results = guests.Guests(2), {}
        for scenario in SCENARIOS:
            start_time = time.monotonic()
            try:
                scenario_results[scenario.__name__] = scenario(cluster)
            except AssertionError as error:
                scenario_results[scenario.__name__] = error
            print(f"{scenario.__name__}: {time.monotonic() - start_time:.0f} s")
        return scenario_results

    (scenario_results,) = helpers.get_return_values(
        support.run_cluster(guests.HOST_CLUSTER, run_scenarios, set_rank_variables=False, timeout_s=1500)
    )

    def get_result(scenario):
        if isinstance(result := scenario_results[scenario.__name__], AssertionError):
            raise result
        return result

    return get_result


def assert_nccl_failed(output):
    # On a slow guest, the transfer times out before NCCL reports its error.
    assert "connect returned" in output or "NCCL made no progress" in output


def build_doctor_report(job, tmp_path):
    (tmp_path / "survey").write_text(job.survey)
    return reporting.build_report(saving.load_file(tmp_path / "survey").results, None)


def test_healthy_isolated_rails_are_unchanged(get_scenario_result, tmp_path):
    job = get_scenario_result(run_healthy_fabric)
    assert (job.variables, job.warnings) == ([{}] * 2, "")
    assert job.transfer_devices == [list(guests.ADAPTERS)] * 2
    report = build_doctor_report(job, tmp_path)
    assert [(row.adapter, row.mtu, row.address, row.status) for row in report.adapters if row.node == "node1"] == [
        ("mlx5_0", 4096, "10.1.0.2", "works"),
        ("mlx5_1", 4096, "10.2.0.2", "works"),
        ("mlx5_10", 4096, "10.3.0.2", "works"),
    ]


def test_disconnected_mlx5_10_is_excluded_and_mlx5_1_is_kept(get_scenario_result):
    job, baseline_errors = get_scenario_result(run_disconnected_adapter)
    assert job.variables == [{"NCCL_IB_HCA": "=mlx5_0,mlx5_1"}] * 2
    assert "RDMA reaches no peer through mlx5_10" in job.warnings
    assert "[rdma-waiting]" in job.output
    assert job.transfer_devices == [["mlx5_0", "mlx5_1"]] * 2
    assert_nccl_failed(baseline_errors)


def test_each_node_uses_its_cabled_port(get_scenario_result):
    job = get_scenario_result(run_different_ports)
    assert job.variables == [{"NCCL_IB_HCA": "=mlx5_0"}, {"NCCL_IB_HCA": "=mlx5_1"}]
    assert job.transfer_devices == [["mlx5_0"], ["mlx5_1"]]


def test_empty_gid_is_replaced_by_automatic_selection(get_scenario_result):
    job, baseline_errors = get_scenario_result(run_empty_gid)
    assert job.variables == [{"NCCL_IB_GID_INDEX": "-1"}] * 2
    assert "GID 3 is empty" in job.warnings and "[rdma-waiting]" not in job.output
    assert job.transfer_devices == [list(guests.ADAPTERS)] * 2
    assert_nccl_failed(baseline_errors)


def test_switch_that_drops_large_frames_causes_socket_fallback(get_scenario_result):
    job = get_scenario_result(run_small_switch_mtu)
    assert job.variables == [{"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}] * 2
    assert "small writes pass, and MTU-sized packets are dropped" in job.warnings
    assert "smaller MTU" in job.warnings
    assert job.transfer_devices == [["eth0"]] * 2


def test_devices_that_cannot_be_opened_are_skipped(get_scenario_result):
    job = get_scenario_result(run_unopenable_devices)
    assert job.variables == [{"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}] * 2
    assert "RDMA cannot be used on node1." in job.warnings and "cannot be opened" in job.warnings


def test_bench_shows_reachability_and_a_throughput_close_to_perftest(get_scenario_result):
    result, perftest_output = get_scenario_result(run_bench)
    links = {(link["src"], link["adapter"]): link for link in result["rdma"]}
    assert len(links) == 4
    for src in (0, 1):
        assert links[src, "mlx5_0"]["outcome"] == "passed"
        assert links[src, "mlx5_1"]["outcome"] in ("unresolved", "silent")  # depends on the ARP cache
    perftest_gbit = next(
        float(row.split()[3]) for row in perftest_output.splitlines() if row.split()[:1] == ["1048576"]
    )
    assert 0.1 < links[1, "mlx5_0"]["gbit_per_s"] / perftest_gbit < 10  # both depend on the machine's load
    assert links[1, "mlx5_1"]["gbit_per_s"] is None

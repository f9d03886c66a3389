"""With --hosts, bench reads its baseline and writes its metrics at the terminal."""

from netpick.model import codec
from netpick.model.reports import BenchResult
from tests.support import Cluster
from tests.support.helpers import SLOW_NETWORK, run_cli
from tests.support.reports import make_links


def test_the_baseline_and_the_metrics_file_are_at_the_terminal(run_on_terminal, tmp_path):
    baseline_path, metrics_path = tmp_path / "baseline.json", tmp_path / "netpick.prom"

    def job(rank):
        rank.run_shell(f"mount -t tmpfs tmpfs {tmp_path}").check_returncode()  # not shared with the nodes
        baseline_path.write_bytes(codec.encode(BenchResult(("box1", "box0"), make_links(2))))
        output = run_cli("bench", "--hosts", "box0,box1", "--baseline", baseline_path, "--prometheus", metrics_path)
        return output, metrics_path.read_text()

    output, metrics = run_on_terminal(Cluster(3, [SLOW_NETWORK]), job)
    assert output.code == 1 and "was 9.4 Gbit/s" in output.err and "[bench-regression]" in output.err
    assert "netpick_bench_success 0.0" in metrics and 'netpick_host_passed{host="box1"} 1.0' in metrics

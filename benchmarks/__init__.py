"""The benchmarks behind docs/performance.md. Each `benchmark_*` function yields a table's header and then its rows."""

from statistics import median


def print_table(rows):
    """Print `rows` as a Markdown table, each row as soon as it is measured. The first row is the header."""
    for index, row in enumerate(rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")


def get_column_medians(rows):
    """Return the median of each column of `rows`."""
    return [median(column) for column in zip(*rows, strict=True)]


def get_column_maxima(rows):
    """Return the maximum of each column of `rows`."""
    return [max(column) for column in zip(*rows, strict=True)]


def build_congestion_control_script(algorithm, network_count):
    """Return a script that selects the TCP congestion control `algorithm` on the networks 10.N.0.0/24 of ethN.

    It is set on the routes, because a namespace's default is limited to the algorithms that the machine allows.
    """
    return "\n".join(
        f"ip route change 10.{index}.0.0/24 dev eth{index} congctl {algorithm}" for index in range(network_count)
    )

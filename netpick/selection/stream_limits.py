"""Upper limits on a job's TCP streams. Each stream costs sockets, threads and start-up time in every process group."""

from collections import Counter

from msgspec import Struct

from netpick.backends import channels, gloo, nccl
from netpick.model import Backend, Node, ProbeResults
from netpick.variables import MAX_STREAMS

_MAX_GLOO_CONNECTIONS = 120  # per rank and process group; up to here, Gloo does not start noticeably slower
_GLOO_FILE_LIMIT_SHARE = 1 / 8  # per process group, since a job may create several and has files of its own
_GLOO_EXTRA_FILES_PER_STREAM = 3  # in addition to its connections: a listener, and its thread's epoll
_NETWORK_BOUND_STREAMS_PER_CORE = 8  # a stream that the network limits mostly sleeps
_MAX_NCCL_THREADS = 4  # per connection; NVIDIA's manual suggests 4 for a generic 100G network
_NCCL_RESERVED_CORES_PER_RANK = 2  # for the rank's main thread and NCCL's proxy thread
_NCCL_TREE_NEIGHBORS = 3
_NCCL_TOTAL_CHANNELS = 16  # over several process groups
_ASSUMED_RANKS_PER_NODE = 8  # if the launcher has not started the ranks yet
_CPU_BINDING_LAUNCHERS = ("srun", "mpirun", "mpiexec")  # a rank's CPU affinity is then its own share of the node


class StreamLimits(Struct, frozen=True):
    """The streams that a backend may use, counted per connection that it makes.

    Attributes:
        max_streams: The limit over all networks of a plan.
        max_cpu_bound_streams: The same limit if each stream keeps a core busy.
        fixed_count: The count on each network if the user has set one, and otherwise 0.
        connection_count: The connections that the backend makes on a network by default. One thread serves them all.
    """

    max_streams: int = 1
    max_cpu_bound_streams: int = 1
    fixed_count: int = 0
    connection_count: int = 1

    def get_streams_per_connection(self, network_count: int, cpu_limited: bool) -> int:
        """Return the stream limit for one connection in a plan of `network_count` networks.

        Unless the user fixed it, this is a power of two: Gloo assigns collectives round-robin, so an odd stream would
        often be idle.
        """
        total_limit = self.max_cpu_bound_streams if cpu_limited else self.max_streams
        return self.fixed_count or floor_power_of_two(total_limit / network_count)

    def get_flows_per_network(self, network_count: int, cpu_limited: bool) -> int:
        """Return the limit on parallel TCP flows on each of `network_count` networks, over all connections."""
        stream_count = self.get_streams_per_connection(network_count, cpu_limited)
        if cpu_limited and stream_count == 1:
            return 1  # one thread serves all connections
        return stream_count * self.connection_count


def compute_stream_limits(results: ProbeResults, backend: Backend) -> StreamLimits:
    """Return the limits for `backend`, from the `streams` option, the user's variables and the nodes' resources."""
    nodes = results.nodes
    requested_count = min((min(node.options.streams, MAX_STREAMS) for node in nodes if node.options.streams), default=0)
    if backend == "nccl":
        if any(map(nccl.has_layout_preset, nodes)):
            layouts = (nccl.get_default_layout(node, list(node.pci_vendors)) for node in nodes)
            return _compute_nccl_limits(results, min(MAX_STREAMS, *(layout.stream_count for layout in layouts)))
        limits = _compute_nccl_limits(results, requested_count)
        socket_counts = nccl.list_preset_socket_counts(nodes)
        if socket_counts and not (len(socket_counts) == 1 and 1 <= socket_counts[0] <= limits.max_streams):
            return _compute_nccl_limits(results, 1)  # a helper thread would activate an unusable socket count
        return limits

    if not results.override:
        if gloo.IFNAME_VARIABLE in results.per_rank_settings:
            return StreamLimits()
        if (repeat_count := max(map(gloo.count_preset_repeats, nodes))) > 1:
            return StreamLimits(fixed_count=repeat_count)
    # Repeated interface names multiply files, threads and ports in every process group, so only a Gloo job that
    # requests streams gets them.
    if results.backend != "gloo":
        return StreamLimits()
    if not requested_count and results.has_auto_streams:
        return _compute_gloo_auto_limits(results)
    return StreamLimits(fixed_count=requested_count)


def _compute_gloo_auto_limits(results: ProbeResults) -> StreamLimits:
    """Return Gloo's limits under `streams="auto"`. Gloo connects every pair of ranks at start-up."""
    peer_count = _count_peers(results)
    file_budget = _GLOO_FILE_LIMIT_SHARE * min(node.limits.open_files for node in results.nodes)
    max_streams = min(
        _get_network_bound_stream_limit(results),
        _MAX_GLOO_CONNECTIONS / peer_count,
        file_budget / (peer_count + _GLOO_EXTRA_FILES_PER_STREAM),
    )
    return StreamLimits(int(max_streams), int(min(max_streams, _get_dedicated_cores_per_rank(results))))


def floor_power_of_two(value: float) -> int:
    """Return the largest power of two that does not exceed `value`, and at least 1."""
    return 1 << (max(1, int(value)).bit_length() - 1)


def _compute_nccl_limits(results: ProbeResults, fixed_count: int) -> StreamLimits:
    """Return NCCL's limits, which leave at least half of each node's files and tasks to the job.

    NCCL connects two ranks when they first communicate, and an all-to-all connects every pair. Each connection and
    direction gets its own threads and sockets. NCCL raises the soft limit on open files, so the hard limit applies.
    """
    peer_count = _count_peers(results)
    connections_per_rank = 2 * (peer_count + _NCCL_TOTAL_CHANNELS * min(peer_count, _NCCL_TREE_NEIGHBORS))
    max_streams = _get_network_bound_stream_limit(results)
    max_threads = _get_nccl_thread_limit(results)
    for node in results.nodes:
        connections_per_node = connections_per_rank * _estimate_rank_count(node)
        file_bound = node.limits.max_open_files / 2 / connections_per_rank - 1
        port_bound = _count_ephemeral_ports(node) / (connections_per_node / 2) - 1
        max_streams = min(max_streams, file_bound, port_bound)
        if node.limits.available_tasks:
            task_budget = node.limits.available_tasks / 2
            max_threads = min(max_threads, task_budget / connections_per_node)
            if task_budget < connections_per_node:
                max_streams = 1
    return StreamLimits(
        max_streams=int(max_streams),
        max_cpu_bound_streams=int(min(max_streams, max_threads)),
        fixed_count=fixed_count,
        connection_count=channels.DEFAULT_CHANNEL_COUNT,
    )


def _get_nccl_thread_limit(results: ProbeResults) -> float:
    """Return how many helper threads per connection the ranks' cores can keep busy.

    A node's only rank both sends and receives on each channel. Of several ranks, one receives and another sends.
    """
    cores = _get_dedicated_cores_per_rank(results)
    cores_per_direction = cores / 2
    if all(_estimate_rank_count(node) > 1 for node in results.nodes):
        cores_per_direction = max(cores_per_direction, cores - _NCCL_RESERVED_CORES_PER_RANK)
    return min(_MAX_NCCL_THREADS, cores_per_direction / channels.DEFAULT_CHANNEL_COUNT)


def _count_peers(results: ProbeResults) -> int:
    """Return how many other ranks each rank connects to, and at least 1."""
    world_size = sum(node.rank_count or _ASSUMED_RANKS_PER_NODE for node in results.nodes)
    return max(1, world_size - 1)


def _get_network_bound_stream_limit(results: ProbeResults) -> float:
    return min(MAX_STREAMS, _NETWORK_BOUND_STREAMS_PER_CORE * _get_cores_per_rank(results))


def _get_dedicated_cores_per_rank(results: ProbeResults) -> float:
    """Return how many cores every rank can keep busy at once. Nodes on one machine share its cores."""
    ranks_by_machine: Counter[str] = Counter()
    for node in results.nodes:
        ranks_by_machine[node.machine_id] += _estimate_rank_count(node)
    machine_shares = (node.limits.cpu_count / ranks_by_machine[node.machine_id] for node in results.nodes)
    return min(_get_cores_per_rank(results), *machine_shares)


def _get_cores_per_rank(results: ProbeResults) -> float:
    """Return the cores that one rank may use, on the node that has the least."""
    if results.launcher in _CPU_BINDING_LAUNCHERS:
        return min(
            min(node.limits.usable_cores, node.limits.cpu_count / _estimate_rank_count(node)) for node in results.nodes
        )
    return min(node.limits.usable_cores / _estimate_rank_count(node) for node in results.nodes)


def _estimate_rank_count(node: Node) -> int:
    return node.rank_count or (_ASSUMED_RANKS_PER_NODE if node.has_gpu else 1)


def _count_ephemeral_ports(node: Node) -> int:
    first_port, last_port = node.tcp.ephemeral_ports
    return last_port - first_port + 1

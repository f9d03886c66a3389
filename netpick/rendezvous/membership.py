"""Validates that the participants of a rendezvous form one job, and assigns their ranks. This module does no I/O.

Wherever a function takes all `participants`, the first is the leader.
"""

from collections.abc import Iterable, Sequence

from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, ParticipantInfo, RankInfo, group_by
from netpick.model.text import format_list, format_number_ranges, get_natural_sort_key

_MAX_GROUP_LINES = 6
_MAX_DUPLICATE_RANK_LINES = 4
_MAX_NAMES_OF_ALL_NODES = 16


def format_node_names(participants: Iterable[ParticipantInfo], max_names: int = 4) -> str:
    """List up to `max_names` of the nodes of `participants`, with their addresses if several share a hostname."""
    nodes = sorted({participant.node_id: participant for participant in participants}.values(), key=_get_sort_key)
    has_duplicate_names = len({node.name for node in nodes}) < len(nodes)
    if has_duplicate_names:
        return format_list((f"{node.name} ({node.source_address or 'the master'})" for node in nodes), max_names)
    return format_list((node.name for node in nodes), max_names)


def get_rank_label(participant: ParticipantInfo) -> str:
    """Return the term for `participant.rank` in messages."""
    return "node rank" if participant.per_node else "rank"


def find_missing_ranks(participants: Sequence[ParticipantInfo]) -> list[int]:
    """Return the ranks that have not joined. The list is empty if ranks are still to be assigned."""
    joined_ranks = {participant.rank for participant in participants}
    if None in joined_ranks:
        return []
    return [rank for rank in range(participants[0].size) if rank not in joined_ranks]


def find_conflict(participants: Sequence[ParticipantInfo]) -> Diagnosis | None:
    """Return the first conflict among `participants` that no further arrival could resolve, if there is one."""
    return (
        _check_same_command(participants)
        or _check_same_rdzv_id(participants)
        or _check_same_size(participants)
        or _check_one_launcher_per_node(participants)
        or _check_ranks_in_range(participants)
        or _check_unique_ranks(participants)
        or _check_node_count(participants)
    )


def assign_ranks(participants: Sequence[ParticipantInfo]) -> tuple[list[RankInfo], list[list[int]]]:
    """Return the `RankInfo` of each participant, and the participants' indices grouped by node.

    The leader's node is the first group, and the leader its first index. The rest are in order of rank.
    """
    ranks = _fill_in_ranks(participants)
    indices_by_node = group_by(sorted(ranks, key=ranks.__getitem__), lambda index: participants[index].node_id)
    rank_infos = {}
    for node_rank, indices in enumerate(indices_by_node.values()):
        for local_rank, index in enumerate(indices):
            if participants[index].per_node:  # several launchers on one machine keep the node ranks that they will use
                rank_infos[index] = RankInfo(ranks[index], len(participants))
            else:
                rank_infos[index] = RankInfo(node_rank, len(indices_by_node), local_rank, len(indices))
    others_on_leader_node = [index for index in indices_by_node.pop(participants[0].node_id) if index != 0]
    node_groups = [[0, *others_on_leader_node], *indices_by_node.values()]
    return [rank_infos[index] for index in range(len(participants))], node_groups


def diagnose_lost_participants(participants: Sequence[ParticipantInfo], unresponsive_s: float | None) -> Diagnosis:
    """Report `participants` that have not responded for `unresponsive_s`, or that have disconnected if it is None."""
    subject = format_node_names(participants)
    if ranks := [participant.rank for participant in participants if participant.rank is not None]:
        subject = f"{format_number_ranges(get_rank_label(participants[0]), ranks)} on {subject}"
    if unresponsive_s is None:
        headline = f"{subject} was interrupted or has died."
        lines = ["See its own log for the cause."]
    else:
        headline = f"{subject} has not responded for {unresponsive_s:.0f} s."
        lines = [
            "It had joined the rendezvous, so it has since died, been suspended or lost its network.",
            "Check its log, and that node's kernel log for an out-of-memory kill.",
        ]
    return Diagnosis(Code.RENDEZVOUS_RANK_LOST, headline, tuple(lines), _list_hostnames(participants))


def diagnose_rank_out_of_range(participant: ParticipantInfo) -> Diagnosis:
    """Report that `participant.rank` is not below `participant.size`."""
    name, label = participant.name, get_rank_label(participant)
    headline = f"{name} has {label} {participant.rank}, but a world size of {participant.size}."
    lines = ("Ranks start at 0, and the world size is the number of processes on all nodes together.",)
    return Diagnosis(Code.LAUNCH_RANK_RANGE, headline, lines, (name,))


def _fill_in_ranks(participants: Sequence[ParticipantInfo]) -> dict[int, int]:
    """Return the rank of each participant by index. Those without one get the unused ranks, in order of hostname."""
    ranks = {index: participant.rank for index, participant in enumerate(participants) if participant.rank is not None}
    unranked_indices = [index for index in range(len(participants)) if index not in ranks]
    unranked_indices.sort(key=lambda index: _get_sort_key(participants[index]))
    unused_ranks = sorted(set(range(len(participants))) - set(ranks.values()))
    return ranks | dict(zip(unranked_indices, unused_ranks, strict=False))


def _get_sort_key(participant: ParticipantInfo) -> list[tuple[int, str]]:
    """Order by hostname and then by address, so that the order is the same on every run."""
    return get_natural_sort_key(f"{participant.name} {participant.source_address}")


def _list_hostnames(participants: Iterable[ParticipantInfo]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(participant.name for participant in participants))


def _list_node_ids(participants: Iterable[ParticipantInfo]) -> set[str]:
    return {participant.node_id for participant in participants}


def _check_same_command(participants: Sequence[ParticipantInfo]) -> Diagnosis | None:
    """Report participants that differ in `purpose`, which includes the protocol version, or in `per_node`."""
    groups = group_by(participants, lambda participant: (participant.purpose, participant.per_node))
    if len(groups) == 1:
        return None
    lines = [
        f"{format_node_names(group)}: netpick {purpose}, once per {'node' if per_node else 'rank'}."
        for (purpose, per_node), group in groups.items()
    ]
    commands_ignoring_watch = {(purpose.replace("watch", "choose"), per_node) for purpose, per_node in groups}
    if len(commands_ignoring_watch) == 1:
        return Diagnosis(Code.LAUNCH_SKIPPED, "only some nodes have NETPICK=watch.", tuple(lines))
    if len({(purpose.partition(" ")[0], per_node) for purpose, per_node in commands_ignoring_watch}) == 1:
        # Every release falls back on this code, whereas those before 0.5.0 stop the job on `launch-mixed`.
        advice = "Install the same netpick on every node."
        headline = "the nodes run different releases of netpick."
        return Diagnosis(Code.LAUNCH_SKIPPED, headline, (*lines[:_MAX_GROUP_LINES], advice))
    headline = "the nodes are running different netpick commands or releases."
    advice = "Run the same command and the same release of netpick on every node. Two jobs need different ports."
    return Diagnosis(Code.LAUNCH_MIXED, headline, (*lines[:_MAX_GROUP_LINES], advice))


def _check_same_rdzv_id(participants: Sequence[ParticipantInfo]) -> Diagnosis | None:
    """Report different values of --rdzv-id, once the participant count shows whether they are one job or several."""
    with_id = (participant for participant in participants if participant.rdzv_id)
    groups = group_by(with_id, lambda participant: participant.rdzv_id)
    if len(groups) < 2:
        return None
    lines = [f"--rdzv-id {rdzv_id}: {format_node_names(group)}." for rdzv_id, group in groups.items()]
    del lines[_MAX_GROUP_LINES:]
    size = participants[0].size
    if len(participants) > size or any(participant.size != size for participant in participants):
        return Diagnosis(Code.RENDEZVOUS_OTHER_JOB, "several jobs are starting at one endpoint.", tuple(lines))
    if len(participants) < size:
        return None
    advice = "torchrun would treat them as separate jobs, and each would wait. Give every node the same --rdzv-id."
    return Diagnosis(Code.LAUNCH_RDZV_ID, "the nodes disagree on torchrun's --rdzv-id.", (*lines, advice))


def _check_same_size(participants: Sequence[ParticipantInfo]) -> Diagnosis | None:
    """Report participants that disagree on the world size or the node count."""
    groups = group_by(participants, lambda participant: participant.size)
    if len(groups) == 1:
        return None
    if participants[0].per_node:
        quantity, advice = "node count", "Give every node the same --nnodes."
    else:
        quantity, advice = "world size", "Give every node the same WORLD_SIZE: the number of processes on all nodes."
    lines = [f"{quantity} {size}: {format_node_names(group)}." for size, group in sorted(groups.items())]
    headline = f"the nodes disagree on the {quantity}."
    return Diagnosis(Code.LAUNCH_WORLD_SIZE, headline, (*lines[:_MAX_GROUP_LINES], advice))


def _check_one_launcher_per_node(participants: Sequence[ParticipantInfo]) -> Diagnosis | None:
    """Report a job that has the expected number of nodes, but more launchers than that."""
    node_count = participants[0].size
    groups = group_by(participants, lambda participant: participant.node_id)
    if not participants[0].per_node or len(groups) != node_count or len(participants) <= node_count:
        return None
    colocated = [participant for group in groups.values() if len(group) > 1 for participant in group]
    headline = f"{len(participants)} launchers joined a job of {node_count} nodes."
    lines = (
        f"The launcher was started more than once on {format_node_names(colocated)}, "
        "but one launcher starts all the ranks of its node.",
        "Start it once on each node. Under Slurm, give srun --ntasks-per-node=1.",
    )
    return Diagnosis(Code.LAUNCH_TASKS_PER_NODE, headline, lines, _list_hostnames(colocated))


def _check_ranks_in_range(participants: Sequence[ParticipantInfo]) -> Diagnosis | None:
    for participant in participants:
        if participant.rank is not None and participant.rank >= participant.size:
            return diagnose_rank_out_of_range(participant)
    return None


def _check_unique_ranks(participants: Sequence[ParticipantInfo]) -> Diagnosis | None:
    """Report ranks that several participants claim, with the likely cause."""
    groups = group_by(participants, lambda participant: participant.rank)
    duplicates = {rank: group for rank, group in groups.items() if rank is not None and len(group) > 1}
    if not duplicates:
        return None
    label = get_rank_label(participants[0])
    lines = [
        f"{label} {rank}: {len(duplicates[rank])} processes, on {format_node_names(duplicates[rank])}."
        for rank in sorted(duplicates)[:_MAX_DUPLICATE_RANK_LINES]
    ]
    if missing_ranks := find_missing_ranks(participants):
        lines.append(f"No process claims {format_number_ranges(label, missing_ranks)}.")

    if _has_local_ranks_as_ranks(participants):
        code, headline = Code.LAUNCH_LOCAL_RANK, "a local rank is being used as the rank."
        advice = "The ranks start at 0 on every node. Use node_rank * processes_per_node + local_rank as the rank."
    elif not participants[0].per_node and all(len(_list_node_ids(group)) == 1 for group in duplicates.values()):
        code, headline = Code.LAUNCH_SHARED_RANK, "several processes of one node have the same rank."
        advice = "Call netpick.configure() once before the workers are started, or give each worker its own RANK."
    elif list(duplicates) == [0]:
        code, headline = Code.LAUNCH_TWO_MASTERS, f"more than one process claims {label} 0."
        advice = f"Only the node at the master address may be {label} 0. Number the others from 1."
    else:
        code = Code.LAUNCH_DUPLICATE_RANK
        headline = f"more than one process claims {format_number_ranges(label, duplicates)}."
        advice = f"Give each process its own {label}. The usual cause is one command line copied to several nodes."
    hostnames = _list_hostnames(participant for group in duplicates.values() for participant in group)
    return Diagnosis(code, headline, (*lines, advice), hostnames)


def _has_local_ranks_as_ranks(participants: Sequence[ParticipantInfo]) -> bool:
    """Return whether there are several nodes, the leader's has several ranks, and each numbers its ranks from 0."""
    groups = group_by(participants, lambda participant: participant.node_id)
    ranks_by_node = [{participant.rank for participant in group} for group in groups.values()]
    if len(ranks_by_node) < 2 or len(ranks_by_node[0]) < 2:
        return False
    return all(ranks == set(range(len(ranks))) for ranks in ranks_by_node)


def _check_node_count(participants: Sequence[ParticipantInfo]) -> Diagnosis | None:
    """Report more participants than the leader's `size`."""
    node_count = participants[0].size
    if len(participants) <= node_count:
        return None
    lines = (
        f"They are {format_node_names(participants, _MAX_NAMES_OF_ALL_NODES)}.",
        "Unless it is a spare, stop the node that does not belong to this job, or raise --nnodes.",
    )
    return Diagnosis(Code.LAUNCH_TOO_MANY, f"{len(participants)} nodes joined a job of {node_count} nodes.", lines)

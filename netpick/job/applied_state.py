"""Records in NETPICK_CHOICE what netpick has set, so that a later call can reuse it or recover the user's values."""

import contextlib
import re
from collections.abc import Mapping, MutableMapping

from msgspec import Struct, field

from netpick.launch import UnknownLaunch, detect_launch, get_scheduler_job_id, torchrun_worker
from netpick.model import Choice, NodeConfig, RankInfo, codec
from netpick.options import Options
from netpick.variables import APPLIED_STATE_VARIABLE, CONTAINER_PREFIX, LAUNCH_VARIABLES

_BACKEND_VARIABLE = re.compile(r"(NCCL|GLOO|TP|TORCHCOMM)_[A-Z_]+")


class AppliedState(Struct, frozen=True):
    """What netpick set, and for which node and job: launchers copy the environment to other nodes, and shells keep it.

    Attributes:
        variables: The values that netpick set.
        replaced: The user's earlier values of those variables.
        flags: The selection flags of `netpick run` as NETPICK_* variables, for a script that selects again.
        node_id: The node for which it is valid. If empty, it only lists netpick's values, and is never reused.
        world_size: The job size for which it is valid, or 0 for any job that is started under it.
        starts_workers_once: Whether the torchrun that is started under it never restarts its workers.
        is_watch: Whether NETPICK=watch produced it, so that no network was applied.
        node_config: Its edits are only the flags that were added to torchrun.
    """

    variables: dict[str, str] = {}
    replaced: dict[str, str] = {}
    flags: dict[str, str] = {}
    node_id: str = field(default="", name="node")
    job_id: str = field(default="", name="job")
    world_size: int = 0
    starts_workers_once: bool = field(default=False, name="final")
    is_watch: bool = False
    node_config: NodeConfig = field(default=NodeConfig(), name="answer")
    rank_info: RankInfo = field(default=RankInfo(), name="place")

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to write to the environment."""
        return not (self.variables or self.node_id)

    def to_choice(self) -> Choice:
        config = self.node_config
        return Choice(
            variables={**config.kept_variables, **self.variables},
            networks=config.networks,
            summary=config.summary,
            warnings=tuple(warning.format_text("warning: ") for warning in config.warnings),
            node_rank=self.rank_info.node_rank,
            nnodes=self.rank_info.nnodes,
            streams=config.streams,
            stream_gain=config.stream_gain,
        )

    def is_valid_for(self, user_environ: Mapping[str, str], options: Options) -> bool:
        """Return whether it was computed for this node and job, so that every other rank can reuse its own too."""
        if not self.node_id:
            return False
        from netpick import host  # slow to import

        if self.node_id != host.get_node_identity() or self.job_id != get_scheduler_job_id(user_environ):
            return False
        if not self.world_size:
            # A worker cannot tell a first start from a restart, since torchrun's count differs from node to node.
            return self.starts_workers_once or torchrun_worker.read_worker_info(user_environ) is None
        launch = detect_launch(user_environ, options)
        return isinstance(launch, UnknownLaunch) or launch.ranks.per_node or launch.ranks.size == self.world_size


def read_applied_state(environ: Mapping[str, str]) -> AppliedState:
    """Decode NETPICK_CHOICE, or return an empty state.

    `netpick env` makes a shell set and unset the variables in it, so one that names any but netpick's is ignored.
    """
    if APPLIED_STATE_VARIABLE in environ:
        with contextlib.suppress(codec.DecodeError):
            state = codec.decode(AppliedState, environ[APPLIED_STATE_VARIABLE])
            names = {CONTAINER_PREFIX.sub("", name) for name in state.variables}
            if all(map(_BACKEND_VARIABLE.fullmatch, names - LAUNCH_VARIABLES)):
                return state
    return AppliedState()


def get_user_environment(environ: Mapping[str, str], network_only: bool) -> dict[str, str]:
    """Return `environ` with netpick's earlier values undone, so that they never count as presets.

    With `network_only`, the ranks and the endpoint that netpick set stay.
    """
    state, user_environ = read_applied_state(environ), dict(environ)
    for name, value in state.variables.items():
        if environ.get(name) != value or (network_only and name in LAUNCH_VARIABLES):
            continue
        if name in state.replaced:
            user_environ[name] = state.replaced[name]
        else:
            del user_environ[name]
    return user_environ


def get_launch_environment(environ: Mapping[str, str], options: Options) -> Mapping[str, str]:
    """Return the environment from which a command detects its launch.

    After `eval "$(netpick env)"`, a command without `master` or `nnodes` belongs to the job that `env` described.
    """
    if options.master or options.nnodes or read_applied_state(environ).job_id != get_scheduler_job_id(environ):
        return get_user_environment(environ, network_only=False)
    return environ


def compute_changes(
    environ: Mapping[str, str], state: AppliedState, network_only: bool = False
) -> dict[str, str | None]:
    """Return the assignments that replace netpick's earlier values in `environ` with `state`. None means unset."""
    user_environ = get_user_environment(environ, network_only)
    restored = {name: user_environ.get(name) for name in environ if environ[name] != user_environ.get(name)}
    return {**restored, **state.variables, APPLIED_STATE_VARIABLE: codec.encode(state).decode()}


def apply_state(state: AppliedState, environ: MutableMapping[str, str], network_only: bool = False) -> None:
    for name, value in compute_changes(environ, state, network_only).items():
        if value is None:
            del environ[name]
        else:
            environ[name] = value

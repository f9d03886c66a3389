"""One process's view of its job, and the entry to that job's rendezvous, which every command uses."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from msgspec import Struct, field

from netpick import host
from netpick.backends import gloo, nccl
from netpick.errors import MeetingError, convert_internal_errors, create_error, create_usage_error
from netpick.job import applied_state
from netpick.job.garbage_collection import suspend_full_collections
from netpick.launch import Launch, UnknownLaunch, detect_launch
from netpick.launch.spec import Certainty, StoreMode
from netpick.launch.torchrun_settings import TorchrunSettings, read_pet_variables
from netpick.model import ParticipantInfo
from netpick.net.event_loop import EventLoop
from netpick.node_name import get_node_name
from netpick.options import Options
from netpick.probe.agent import ProbeAgent
from netpick.rendezvous import (
    LeaderSession,
    ParticipantSession,
    RendezvousContext,
    RequestHandlers,
    join_rendezvous,
    membership,
)
from netpick.rendezvous.context import JoinTimer
from netpick.rendezvous.messages import PROTOCOL
from netpick.store.tls import MIN_TORCH_WITH_TLS, TlsContexts, create_tls_error, load_tls_contexts
from netpick.store.torch_version import get_torch_version

# "choose" selects a network, and "number" only assigns node ranks. Other releases compare these values.
type Purpose = Literal["choose", "watch", "number", "doctor", "bench"]

# A rank that is not below the world size can never run, and joins only so that the others get the diagnosis.
_OUT_OF_RANGE_TIMEOUT_S = 5.0
# Wrapper scripts may give these a different value on each rank, which the leader must know.
_PER_RANK_VARIABLES = (nccl.IFNAME_VARIABLE, gloo.IFNAME_VARIABLE, "NCCL_IB_HCA", "NCCL_IB_GID_INDEX")


class Job(Struct, frozen=True):
    environ: Mapping[str, str]  # without the values that netpick set earlier
    options: Options
    launch: Launch
    node_id: str = field(default_factory=host.get_node_identity)


def create_diagnostic_job(environ: Mapping[str, str], options: Options) -> Job:
    """Return the job for `doctor` or `bench`, which run once on each node. If no other is named, it has one node."""
    launch_environ = applied_state.get_launch_environment(environ, options)
    launch = detect_launch(launch_environ, options, TorchrunSettings(variables=read_pet_variables(launch_environ)))
    if isinstance(launch, UnknownLaunch):
        raise launch.to_error() or create_usage_error(f"{launch.reason}.", "Give --master HOST and --nnodes N.")
    return Job(applied_state.get_user_environment(environ, network_only=False), options, launch)


@contextlib.contextmanager
def join_job(
    job: Job,
    purpose: Purpose,
    create_handlers: Callable[[EventLoop], RequestHandlers] | None = None,
    idle_timeout_s: float | None = None,
) -> Iterator[LeaderSession | ParticipantSession]:
    """Join `job`'s rendezvous, serving probe requests and those of `create_handlers`.

    The leader enters the block once all ranks have joined, and a participant once it has its NodeConfig. If netpick
    itself fails on one rank, all raise the NetpickError `netpick-internal`. `idle_timeout_s` replaces the job's
    timeout during the join phase, and counts from the last rank's arrival.
    """
    with convert_internal_errors(), suspend_full_collections(), contextlib.closing(EventLoop()) as loop:
        tls = _load_tls_contexts(job)
        handlers = {**ProbeAgent(loop, job.environ, job.options).handlers}
        if create_handlers:
            handlers.update(create_handlers(loop))
        participant = _describe_participant(job, purpose)
        is_rank_in_range = (participant.rank or 0) < participant.size
        timeout_s = job.options.timeout if is_rank_in_range else min(job.options.timeout, _OUT_OF_RANGE_TIMEOUT_S)
        timer = JoinTimer(timeout_s, time.monotonic(), idle_timeout_s)
        is_diagnostic = purpose in ("doctor", "bench")
        context = RendezvousContext(loop, job.launch, participant, handlers, timer, is_diagnostic, tls=tls)
        if not is_rank_in_range:
            if job.launch.endpoint.hosts and not job.launch.is_single_node:
                with contextlib.suppress(MeetingError), join_rendezvous(context):
                    pass
            raise create_error(membership.diagnose_rank_out_of_range(participant))
        with join_rendezvous(context) as session:
            yield session


def _load_tls_contexts(job: Job) -> TlsContexts | None:
    """Return the TLS settings of `job`'s store, if it has any. Raise `meeting-tls` if they cannot be used."""
    tls = None if job.launch.is_single_node else load_tls_contexts(job.environ)
    if tls and job.launch.store_mode is not StoreMode.BUILTIN:
        version = get_torch_version()
        if version and version < MIN_TORCH_WITH_TLS:
            headline = "torch {}.{} ignores {}, so its store has no TLS.".format(*version, tls.variables)
            raise create_tls_error(headline, "Upgrade to torch 2.16 or later, or unset the TLS variables.")
    return tls


def _describe_participant(job: Job, purpose: Purpose) -> ParticipantInfo:
    ranks = job.launch.ranks
    return ParticipantInfo(
        name=get_node_name(),
        node_id=job.node_id,
        size=ranks.size,
        rank=ranks.rank,
        per_node=ranks.per_node,
        purpose=f"{purpose} (protocol {PROTOCOL})",  # every release rejects a job whose purposes differ
        backend=job.options.backend,
        override=job.options.override,
        presets={name: job.environ[name] for name in _PER_RANK_VARIABLES if name in job.environ},
        rdzv_id=job.launch.agent.rdzv_id,
        is_inferred=job.launch.certainty is not Certainty.STATED,
    )

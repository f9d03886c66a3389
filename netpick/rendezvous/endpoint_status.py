"""What a connection attempt can observe at a `(host, port)` endpoint where the rendezvous store may be."""

import enum

Endpoint = tuple[str, int]


class EndpointStatus(enum.StrEnum):
    """The latest observation of one endpoint."""

    # A TCPStore holds the port.
    JOB_RENDEZVOUS = "job"  # a job's rendezvous, which `doctor` and `bench` must not join
    STORE_IN_USE = "foreign"  # a store that a job is using without netpick
    NO_LEADER = "leaderless"  # a store without a heartbeat
    LEADER_FOUND = "met"  # a store in which this process can join or lead a rendezvous

    # Something else accepts the connection.
    PROTOCOL_MISMATCH = "stranger"  # it responds, but not as a TCPStore
    CLOSED = "closed"  # it closes the connection
    NO_RESPONSE = "silent"  # it sends nothing

    # The connection fails.
    REFUSED = "refused"  # ECONNREFUSED
    REJECTED = "rejected"  # another error, such as EHOSTUNREACH
    DROPPED = "dropped"  # the connect timed out
    NO_ROUTE = "no-route"  # ENETUNREACH or EAFNOSUPPORT


STORE_STATUSES = (
    EndpointStatus.JOB_RENDEZVOUS,
    EndpointStatus.STORE_IN_USE,
    EndpointStatus.NO_LEADER,
    EndpointStatus.LEADER_FOUND,
)
UNREACHABLE_STATUSES = (EndpointStatus.REJECTED, EndpointStatus.DROPPED, EndpointStatus.NO_ROUTE)

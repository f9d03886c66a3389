"""The event loop, the cancellable worker thread, and the socket helpers that the rendezvous and the probes share.

Only `event_loop` and `async_sockets` import asyncio, so code that needs just `sockets` or `worker` starts without it.
"""

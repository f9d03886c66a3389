"""Detects the launch of a command line, for unit tests that use no network."""

import shlex

from netpick import launch, options
from netpick.launch import command as commands
from netpick.launch import master_lookup

C10D_LINE = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint"
NODE_OPTIONS = {"master": "head", "nnodes": 2}


def make_master_remote(monkeypatch):
    monkeypatch.setattr(master_lookup, "is_local_host", lambda host: False)
    monkeypatch.setattr(master_lookup, "is_forwarded_here", lambda *args, **kwargs: False)
    monkeypatch.setattr(master_lookup, "is_recognized_by_c10d", lambda host: host == "known")


def detect_from_command(line, environ, keywords):
    command = commands.parse_command(shlex.split(line), environ)
    return command, launch.detect_launch(environ, options.parse_options(environ, **keywords), command.torchrun)

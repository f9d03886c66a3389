"""The command that follows `netpick run`: which launcher it starts, and with which settings."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from netpick.launch import containers
from netpick.launch.registry import REMOTE_COMMANDS
from netpick.launch.torchrun_flags import parse_torchrun_flags
from netpick.launch.torchrun_settings import PLACEHOLDER, TorchrunSettings, read_pet_variables
from netpick.model import addresses

_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
# Programs that run the rest of their command line.
_WRAPPERS = frozenset(
    """env exec time timeout nice ionice chrt nohup setsid stdbuf unbuffer taskset numactl prlimit sudo strace
    perf nsys ncu rocprof conda mamba micromamba uv poetry pipenv pdm hatch pixi apptainer singularity shifter
    docker podman enroot netpick""".split()  # noqa: SIM905
)
_ASSIGNMENT = re.compile(r"\w+=")
_INTERPRETER = re.compile(r"python[\d.]*t?")
_MAX_SCRIPT_BYTES = 64 << 10
_MAX_WORDS_SEARCHED_FOR_SCRIPTS = 4
_MAX_TORCHRUN_WORDS = 4  # per command line; each one costs a parse of the whole line
_MAX_TORCHRUN_LINES = 256  # per script
# Anchored at the start of a word, or a long word would take seconds.
_SCRIPT_NAME = re.compile(r"""(?<![^\s"'])[^\s"']+\.sh\b""")
# $(which NAME), or any other $(...), $((...)) or `...` within one line. Each counts as one word.
_SUBSTITUTION = re.compile(r"\$\((?:which|command -v) (\w+)\)|\$\((?:[^()\n]|\([^()\n]*\))*\)|`[^`\n]*`")
_NESTED_SHELL = re.compile(r"""sh(?: +-\w+){0,8} +-\w*c +(['"])(.*?)(?<!\\)\1""", re.DOTALL)  # bash -c 'more lines'


class Command(Struct, frozen=True):
    """A parsed command line.

    Attributes:
        words: Empty for `netpick env`, which has no command.
        torchrun: The flags of a torchrun among `words`, and the PET_* variables.
        flags_end: The index of the first word after torchrun's flags.
        remote_launcher: A program such as srun or ssh, which runs the rest of the line on other nodes.
        caller: The command line of the process that called `netpick env`, whose script may start torchrun.
    """

    words: tuple[str, ...] = ()
    torchrun: TorchrunSettings = TorchrunSettings()
    flags_end: int = 0
    remote_launcher: str = ""
    caller: tuple[str, ...] = ()

    @property
    def has_placeholders(self) -> bool:
        return any(map(PLACEHOLDER.search, self.words))

    @property
    def reads_launch(self) -> bool:
        """Whether it evidently takes its nodes or its rank from netpick. `netpick env` is assumed to."""
        return self.torchrun.is_on_command_line or self.torchrun.is_in_script or self.has_placeholders or not self.words

    @property
    def is_self_contained(self) -> bool:
        """Whether it is a torchrun that would find its peers without netpick."""
        is_torchrun = self.torchrun.is_on_command_line or self.torchrun.backend == "c10d"
        return is_torchrun and self.torchrun.specifies_nodes_and_master() and not self.has_placeholders

    @property
    def has_complete_torchrun_in_script(self) -> bool:
        """Whether a script has a torchrun line with its own flags for the node count, the master and the node rank."""
        lines = (line for line in self.find_torchruns_in_scripts() if not line.is_standalone)
        return any(line.specifies_nodes_and_master() and not line.lacks_node_rank() for line in lines)

    def runs_program(self, *programs: str) -> bool:
        """Return whether a word names one of `programs`, ignoring a version suffix as in python3.12."""
        return any(_get_program_name(word).rstrip("0123456789.") in programs for word in self.words or self.caller[:1])

    def read_scripts(self) -> Iterator[str]:
        """Yield, without comments, the text of `bash -c TEXT` or of a named script, and of the .sh files in it."""
        for word in (self.words or self.caller)[:_MAX_WORDS_SEARCHED_FOR_SCRIPTS]:
            script = _read_script(word) or word
            nested_scripts = (_read_script(os.path.expandvars(path)) for path in _SCRIPT_NAME.findall(script))
            for text in (script, *nested_scripts):
                yield re.sub(r"(?m)^\s*#.*", "", text).replace("\\\n", " ")

    def find_torchruns_in_scripts(self) -> Iterator[TorchrunSettings]:
        """Yield each torchrun line in `read_scripts`. The shell has yet to expand them, so they give no ranks."""
        lines = [line for line in self._split_script_lines() if "torchrun" in line or "torch.distributed." in line]
        for line in lines[:_MAX_TORCHRUN_LINES]:
            with contextlib.suppress(ValueError):
                torchrun = parse_command(shlex.split(line, comments=True), {}, is_script_line=True).torchrun
                if torchrun.is_on_command_line:
                    yield torchrun

    def find_container(self) -> tuple[containers.Container | None, bool]:
        """Return the first container that the command starts, and whether it is a script that starts it."""
        container = containers.find_container(self.words)
        if container and _is_executed(self.words[: container.program_index], is_module=False):
            return container, False
        for line in self._split_script_lines():
            if any(program in line for program in containers.RUNTIMES):
                with contextlib.suppress(ValueError):
                    if container := containers.find_container(shlex.split(line, comments=True)):
                        return container, True
        return None, False

    def _split_script_lines(self) -> list[str]:
        """Return the simple commands in `read_scripts`, with each command substitution reduced to one word."""
        text = _SUBSTITUTION.sub(lambda match: match[1] or "$VALUE", "\n".join(self.read_scripts()))
        return re.split(r"\n|&&|\|\||;", _NESTED_SHELL.sub(r"\n\2\n", text))

    def get_torchrun_setting(self, name: str) -> str:
        """Return torchrun's setting `name` from the command line, a script or a PET_* variable, or else ""."""
        in_scripts = [] if self.torchrun.is_on_command_line else self.find_torchruns_in_scripts()
        return next(filter(None, (torchrun.get(name) for torchrun in (*in_scripts, self.torchrun))), "")

    def render_words(self, values: Mapping[str, str], flags: Sequence[str] = ()) -> list[str]:
        """Fill the placeholders from `values`, and insert `flags` after torchrun's own, where they take precedence."""

        def fill_placeholder(match: re.Match[str]) -> str:
            value = values[match[1]]
            port_follows = re.match(r":(\d|\{master_port\}|\$)", match.string[match.end() :])
            return f"[{value}]" if port_follows and addresses.is_v6(value) else value

        words = [*self.words[: self.flags_end], *flags, *self.words[self.flags_end :]]
        return [PLACEHOLDER.sub(fill_placeholder, word) for word in words]


def parse_command(words: Sequence[str], environ: Mapping[str, str], is_script_line: bool = False) -> Command:
    """Find the first torchrun in `words`, and combine its flags with the PET_* variables in `environ`.

    With `is_script_line`, any words may precede torchrun, since they can be shell syntax or unexpanded variables.
    """
    pet_variables = read_pet_variables(environ)
    for index, word, is_module in itertools.islice(_find_torchrun_words(words), _MAX_TORCHRUN_WORDS):
        is_program = is_script_line or _is_executed(words[:index], is_module)
        if is_program and (flags := parse_torchrun_flags(words[index + 1 :])):
            prefix = words[:index]
            assigned = read_pet_variables(dict(word.split("=", 1) for word in prefix if "=" in word))  # as after `env`
            torchrun = TorchrunSettings(
                {**assigned, **flags.values},
                pet_variables,
                is_on_command_line=True,
                is_unwrapped=not prefix or (is_module and len(prefix) <= len(["python", "-m"])),
            )
            return Command(tuple(words), torchrun, index + 1 + flags.word_count, _find_remote_launcher(prefix))
    torchrun = TorchrunSettings(variables=pet_variables)
    return Command(tuple(words), torchrun, remote_launcher=_find_remote_launcher(words[:1]))


def _find_torchrun_words(words: Sequence[str]) -> Iterator[tuple[int, str, bool]]:
    """Yield the index and text of each of `words` that names torchrun, and whether it is the module's name."""
    for index, word in enumerate(words):
        is_module = word.removeprefix("-m") in _TORCHRUN_MODULES
        if is_module or _get_program_name(word) == "torchrun":
            yield index, word, is_module


def _is_executed(prefix: Sequence[str], is_module: bool) -> bool:
    """Return whether the word after `prefix` is a program that is run, and not an argument of another program.

    That is certain only if `prefix` starts with a known wrapper, and passes control to no script on the way.
    """
    words = [word for word in prefix if not _ASSIGNMENT.match(word)]
    if is_module:  # the interpreter and its flags end the prefix
        interpreter_indices = [
            index for index, word in enumerate(words) if _INTERPRETER.fullmatch(_get_program_name(word))
        ]
        interpreter_index = interpreter_indices[-1] if interpreter_indices else 0
        if any(word.endswith(".py") or word == "-c" for word in words[interpreter_index:]):
            return False
        words = words[:interpreter_index]
    if not words:
        return True
    if _get_program_name(words[0]).partition(".")[0] not in _WRAPPERS | REMOTE_COMMANDS:
        return False
    return not any(word.endswith((".py", ".sh")) or _INTERPRETER.fullmatch(_get_program_name(word)) for word in words)


def _read_script(path: str) -> str:
    """Return the text at `path`, or "" if that cannot be a shell script."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_SCRIPT_BYTES and not path.endswith(".py"):
            return Path(path).read_text(errors="replace")
    return ""


def _get_program_name(word: str) -> str:
    return os.path.basename(word).removesuffix(".exe")


def _find_remote_launcher(words: Sequence[str]) -> str:
    names = (_get_program_name(word).partition(".")[0] for word in words)  # as in mpiexec.hydra
    return next((name for name in names if name in REMOTE_COMMANDS), "")

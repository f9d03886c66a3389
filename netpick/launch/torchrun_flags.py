"""Parses torchrun's flags as torchrun does, without importing torch."""

import argparse
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

# All of torchrun's flags are needed: any unique prefix stands for a flag, and the script is the first word left over.
_FLAGS_WITH_VALUE = """nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf max-restarts monitor-interval
    start-method event-log-handler role log-dir redirects tee local-ranks-filter duplicate-stdout-filters
    duplicate-stderr-filters node-rank master-addr master-port local-addr logs-specs numa-binding signals-to-handle
    shutdown-timeout exit-barrier-timeout log-line-prefix-template"""
_BOOLEAN_FLAGS = "standalone module no-python run-path virtual-local-rank use-env"
_SHORT_FLAGS = {"module": "-m", "redirects": "-r", "tee": "-t"}


class ParsedFlags(NamedTuple):
    values: dict[str, str]
    word_count: int  # how many leading words are flags and their values


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse_torchrun_flags(words: Sequence[str]) -> ParsedFlags | None:
    """Parse the `words` that follow torchrun's name. Returns None if torchrun would reject them."""
    parser = _build_parser()
    try:
        while True:
            parsed, unknown_words = parser.parse_known_args(words)
            # argparse takes an unknown flag that contains a space for the script.
            first_unknown = [*unknown_words, *parsed.script][0]
            if not re.match(r"--\w", first_unknown):
                break
            _add_unknown_flag(parser, first_unknown, words[words.index(first_unknown) + 1 :])
    except (ValueError, argparse.ArgumentError):
        return None
    values = vars(parsed)
    word_count = len(words) - len(values.pop("script"))
    if word_count and words[word_count - 1] == "--":
        word_count -= 1
    return ParsedFlags(values, word_count)


def _build_parser() -> argparse.ArgumentParser:
    parser = _RaisingParser(add_help=False, argument_default=argparse.SUPPRESS)
    for name in _FLAGS_WITH_VALUE.split():
        parser.add_argument(*_list_option_strings(name))
    for name in _BOOLEAN_FLAGS.split():
        parser.add_argument(*_list_option_strings(name), action="store_const", const="1")
    parser.add_argument("script", nargs=argparse.PARSER)
    return parser


def _add_unknown_flag(parser: argparse.ArgumentParser, flag: str, following_words: Sequence[str]) -> None:
    """Add a flag of a later torch release. The next word is its value, unless that looks like the script."""
    next_word_is_value = len(following_words) > 1 and not re.match(r"-|.*\.(py|sh)$", following_words[0])
    parser.add_argument(flag.partition("=")[0], action="store" if "=" in flag or next_word_is_value else "store_true")


def _list_option_strings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}", _SHORT_FLAGS.get(name, f"--{name}")]))

"""Merging of the nodes' output into prefixed lines."""

import pytest

from netpick.remote import multiplexer
from netpick.remote.hostlist import SshHost
from netpick.remote.multiplexer import OutputMultiplexer
from netpick.remote.protocol import FrameKind


def test_lines_are_intact_for_any_chunk_size(capsysbinary):
    data = b"one\n\ntwo\r\n\r\n\r 5%\r10%\n\xff end"
    for chunk_size in range(1, len(data) + 1):
        output = OutputMultiplexer(deduplicate=False)
        for offset in range(0, len(data), chunk_size):
            for name in "ab":
                output.write(SshHost(name), FrameKind.STDOUT, data[offset : offset + chunk_size])
        output.close()
        lines = capsysbinary.readouterr().out.split(b"\n")
        for prefix in (b"a: ", b"b: "):
            host_lines = [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]
            assert host_lines == [b"one", b"", b"two", b"", b"10%", b"\xff end"], chunk_size


@pytest.mark.parametrize("template", [b"\r%d%%", b"%d%%\r", b"\n\r%d%%\x1b[A"], ids=["tqdm", "rsync", "nested"])
def test_progress_bar_is_printed_periodically_and_on_completion(capsysbinary, monkeypatch, template):
    output = OutputMultiplexer(deduplicate=False)
    for percent in range(101):
        monkeypatch.setattr(multiplexer, "PROGRESS_INTERVAL_S", 0 if percent == 50 else 1000)
        output.write(SshHost("a"), FrameKind.STDOUT, template % percent)
    output.close()
    assert [token for token in capsysbinary.readouterr().out.split() if token != b"a:"] == [b"50%", b"100%"]


def test_unwritable_log_file_is_reported_once(tmp_path, capsys, caplog):
    (tmp_path / "a.log").symlink_to("/dev/full")
    output = OutputMultiplexer(deduplicate=False, log_directory=tmp_path)
    for _ in range(2):
        output.write(SshHost("a"), FrameKind.STDOUT, b"line\n")
    output.close()
    assert capsys.readouterr().out == "a: line\n" * 2
    assert caplog.text.count("No space left") == 1

"""Selection of the environment variables that --hosts forwards."""

import pytest

from netpick.remote.forwarding import select_forwarded_variables


def test_node_specific_variables_are_withheld(caplog):
    environ = {
        "NETPICK": "1",
        "NETPICK_INTERFACES": "eth*",
        "NETPICK_NODE_RANK": "0",
        "NETPICK_NODE_NAME": "laptop",
        "NCCL_DEBUG": "INFO",
        "NCCL_SOCKET_IFNAME": "wlan0",
        "NCCL_COMM_ID": "10.0.0.9:1",
        "GLOO_SOCKET_IFNAME": "wlan0",
        "LOCAL_RANK": "0",
        "TOKEN": "secret",
        "UNNAMED": "1",
    }
    env_flags = ["TOKEN", "VLLM_HOST_IP=10.0.0.9", "TP_SOCKET_IFNAME=eth1"]
    forwarded = select_forwarded_variables(environ, env_flags, same_python=False)
    assert forwarded.overrides == {"NETPICK": "1", "TOKEN": "secret", "TP_SOCKET_IFNAME": "eth1"}
    assert forwarded.defaults == {"NETPICK_INTERFACES": "eth*", "NCCL_DEBUG": "INFO"}
    assert "not forwarding GLOO_SOCKET_IFNAME, NCCL_COMM_ID, NCCL_SOCKET_IFNAME and VLLM_HOST_IP" in caplog.text


@pytest.mark.parametrize(
    ("env_flags", "same_python", "overrides", "defaults", "search_paths"),
    [
        ([], True, "PATH", "TORCH_NCCL_X", "PYTHONPATH"),
        ([], False, "", "TORCH_NCCL_X", ""),
        (["PYTHONPATH", "LIST=a=1,b"], True, "PATH PYTHONPATH LIST", "TORCH_NCCL_X", ""),
        (["HF_*, TORCH_NCCL_X", "NONE_*"], False, "TORCH_NCCL_X", "HF_A HF_B", ""),
        (["HF_[A]"], False, "", "HF_A TORCH_NCCL_X", ""),
        (["*"], True, "PATH", "HF_A HF_B TORCH_NCCL_X", "PYTHONPATH"),
    ],
)
def test_each_variable_gets_the_expected_precedence(env_flags, same_python, overrides, defaults, search_paths):
    environ = dict.fromkeys(["PATH", "PYTHONPATH", "TORCH_NCCL_X", "HF_A", "HF_B", "RANK", "NETPICK_SAVE"], "1")
    forwarded = select_forwarded_variables(environ, env_flags, same_python)
    actual = [" ".join(group) for group in (forwarded.overrides, forwarded.defaults, forwarded.search_paths)]
    assert actual == [overrides, defaults, search_paths]

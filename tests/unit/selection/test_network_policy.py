"""The NetworkPolicy in a pod's diagnosis contains no text from a peer that a shell could interpret."""

import pytest

from netpick.model import Node
from netpick.model.node_parts import PodInfo
from netpick.selection.network_policy import format_network_policy_fix


@pytest.mark.parametrize("label", ["", "other=a", "app=a'b", "app=a\n"])
def test_policy_selects_the_namespace_without_a_common_valid_label(label):
    nodes = [Node("pod", (), pod=PodInfo(True, "a'b", each)) for each in ("app=a", label)]
    text = "\n".join(format_network_policy_fix(nodes, 29500))
    assert text.count("podSelector: {}") == 2
    assert "every pod in the namespace" in text
    assert "a'b" not in text

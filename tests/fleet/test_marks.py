import pytest

from oomwatch.fleet.marks import origin_in_prefix, origin_in_record
from oomwatch.records.origin import Origin

TEXT = "(EngineCore pid=7) ERROR 01-15 08:00:00 [core.py:1] torch.OutOfMemoryError"


@pytest.mark.parametrize(
    ("prefix", "origin"),
    [
        ("[pod/chat-0/vllm] ", Origin(pod="chat-0")),
        ("chat-7d9f8b6c5d-x7k2p vllm ", Origin(pod="chat-7d9f8b6c5d-x7k2p")),
        ("serving chat-0 vllm 2026-05-28T20:30:00.1Z ", Origin(namespace="serving", pod="chat-0")),
        ("bare oomwatch ", Origin(pod="bare")),
        ("May  8 20:30:00 gpu-3 vllm[412]: ", Origin("gpu-3")),
        ("2026-05-28T20:30:00+0000 GPU3.example.com python3[412]: ", Origin("GPU3.example.com")),
        ('2026-05-28T20:30:00Z {node_name="gpu-3", pod="chat-0"} ', Origin(pod="chat-0", node="gpu-3")),
        ("", Origin()),
        ("vllm-1  | ", Origin()),
        ("worker died with ", Origin()),
        ("2026-05-28T20:30:00.1Z stderr F ", Origin()),
        ("2026-05-28T20:30:00.1Z vllm[412]: ", Origin()),
        ("the prompt was [pod/other/vllm] ", Origin()),
    ],
)
def test_only_a_tools_prefix_names_a_place(prefix, origin):
    assert origin_in_prefix(prefix + TEXT) == origin


@pytest.mark.parametrize(
    ("record", "origin"),
    [
        ({"kubernetes": {"pod_name": "chat-0", "pod_namespace": "a", "pod_node_name": "n"}}, Origin(None, "a", "chat-0", "n")),
        ({"_HOSTNAME": "gpu-3", "MESSAGE": "x"}, Origin("gpu-3")),
        ({"namespace": "logging", "node": "collector", "host": "0.0.0.0"}, Origin()),
        ({"pod": "No name\n", "labels": 3}, Origin()),
    ],
)  # fmt: skip
def test_only_a_collectors_labels_name_a_place(record, origin):
    assert origin_in_record(record) == origin

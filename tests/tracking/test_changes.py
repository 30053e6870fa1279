from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch
from oomwatch.tracking.changes import changed_flags
from tests.support.made_cases import launch


def test_a_number_moves_from_its_default():
    changes = changed_flags(launch("--max-num-seqs 64"), launch("--max-num-seqs 32 --gpu-memory-utilization 0.98"))
    assert changes == [
        Change("--gpu-memory-utilization", "0.9", "0.98", "up"),
        Change("--max-num-seqs", "64", "32", "down"),
    ]


def test_switches_versions_and_variables():
    before = launch("--enforce-eager", "0.18.0", env={"CUDA_VISIBLE_DEVICES": "0"})
    changes = changed_flags(before, launch(env={"CUDA_VISIBLE_DEVICES": "1"}))
    assert [(change.name, change.direction) for change in changes] == [
        ("version", "set"),
        ("--enforce-eager", "unset"),
        ("env:CUDA_VISIBLE_DEVICES", "set"),
    ]


def test_another_spelling_of_a_value_is_no_change():
    assert (
        changed_flags(launch("--max-model-len 8K"), launch("--max-model-len 8192 --gpu-memory-utilization 0.90")) == []
    )


def test_a_flag_that_was_not_seen_has_not_changed():
    assert changed_flags(launch("--max-num-seqs 64"), Launch()) == []

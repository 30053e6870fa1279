import shlex

from oomwatch.advice.plans import with_command
from oomwatch.advice.rehearsed import proven, respelled
from oomwatch.engine.command import parse_command
from oomwatch.records.incident import Change, Fix

SHARE = "--gpu-memory-utilization"


def launch(flags):
    return parse_command(shlex.split(f"vllm serve m {flags}"))


def test_a_chain_of_fixes_is_one_from_the_first_value_to_the_last():
    chain = [
        Fix([Change(SHARE, 0.98, 0.95, "down")], "outdated", "outdated"),
        Fix([Change("--max-num-seqs", 256, 64, "down")], "a smaller sampler", "64 at a time"),
        Fix([Change(SHARE, 0.95, 0.9, "down")], "frees 1 GiB", "a smaller pool"),
    ]
    fix = proven(chain, launch("--gpu_memory_utilization=0.98"))
    assert fix.changes == [Change(SHARE, 0.98, 0.9, "down"), chain[1].changes[0]]
    assert (fix.command, fix.checked) == ("vllm serve m --gpu_memory_utilization=0.9 --max-num-seqs 64", "restart")
    assert (fix.why, fix.cost) == ("a smaller sampler; frees 1 GiB", "64 at a time; a smaller pool")


def test_a_respelled_fix_names_the_users_secrets_once_and_the_users_file():
    ran, typed = (
        launch("--hf-token REDACTED --config copy.yaml --port 1"),
        launch("--hf-token REDACTED --config own.yaml"),
    )
    fix = respelled(with_command(Fix([Change(SHARE, 0.98, 0.9, "down")], "why", "cost"), ran), ran, typed)
    assert fix.command == f'vllm serve m --hf-token "${{HF_TOKEN:?}}" --config own.yaml {SHARE} 0.9'
    assert fix.cost.startswith("cost; ") and fix.cost.count("HF_TOKEN") == 1
    assert respelled(Fix([], "make the change in copy.yaml", ""), ran, typed).why == "make the change in own.yaml"

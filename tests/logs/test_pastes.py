"""What people paste beside a log, and several files."""

import pytest

from oomwatch.records.units import GIB, MIB
from oomwatch.tracking.explanation import saved_failures
from tests.support import logs
from tests.support.logs import SHUTDOWN, crash, failures, logged, only_failure, read, serving, torch_oom

SMI = """\
+-----------------------------------------------------------------------------------------+
| NVIDIA-SMI 570.00       Driver Version: 570.00      CUDA Version: 12.8                  |
|=========================================+========================+======================|
|   0  NVIDIA A10                     On  |   00000000:00:1E.0 Off |                    0 |
|  0%   30C    P0             60W /  150W |       4MiB /  23028MiB |      0%      Default |
|   1  NVIDIA A10                     On  |   00000000:00:1F.0 Off |                    0 |
|  0%   30C    P0             60W /  150W |   20100MiB /  23028MiB |     40%      Default |
+-----------------------------------------+------------------------+----------------------+
|    1   N/A  N/A            3100      C   VLLM::EngineCore                      20000MiB |
|    1   N/A  N/A             900      G   /usr/lib/xorg/Xorg                       90MiB |
"""
FREE_CHECK = "ValueError: Free memory on device (2.0/22.0 GiB) on startup is less than desired GPU memory utilization (0.9, 19.8 GiB).\n"
DESCRIBED = """\
Name:             chat-7d9f-x2k
Init Containers:
  watcher:
    Container ID:  containerd://01
    Image:         oomwatch:1
    Args:
      watch
    Limits:
      memory:  128Mi
Containers:
  server:
    Container ID:  containerd://02
    Image:         vllm/vllm-openai:v0.11.0
    Args:
      --model
      example/chat-8b
      --api-key
      hunter2
      --max-model-len=4096
    State:          Waiting
      Reason:       CrashLoopBackOff
    Last State:     Terminated
      Reason:       {reason}
      Exit Code:    {code}
    Restart Count:  4
    Limits:
      memory:          12Gi
      nvidia.com/gpu:  1
    Requests:
      memory:          8Gi
    Environment:
      HF_TOKEN:                 hunter3
      PYTORCH_CUDA_ALLOC_CONF:  expandable_segments:True
Events:
  {event}
"""
PROBE_KILL = "Normal  Killing  40s  kubelet  Container server failed startup probe, will be restarted"


def launch_of(*files):
    return read(*files)[0][-1].launch


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve example/m -tp 2 --max_model_len=4096",
        "(env) me@box:~$ nohup vllm serve example/m -tp 2 --max-model-len 4096 > out.log 2>&1 &",
        "!python3 -m vllm.entrypoints.openai.api_server --model example/m --tensor-parallel-size 2 --max-model-len 4096",
        "$ docker run --gpus all \\\n>  -p 8000:8000 \\\n>  vllm/vllm-openai:latest \\\n>  --model example/m -tp 2 --max-model-len 4096",
        "vllm serve example/m\n  -tp 2\n  --max-model-len 4096",
        "`vllm serve example/m -tp 2 --max-model-len 4096`",
        "2026-03-04 10:00:00 INFO Running command: /opt/bin/vllm serve example/m -tp 2 --max-model-len 4096",
        'llm = LLM(\n    model="example/m",  # small\n    tensor_parallel_size=2,\n    max_model_len=4096, seed=args.seed)',
        'containers:\n- name: server\n  image: vllm/vllm-openai\n  args:\n    - --model\n    - example/m\n    - -tp=2\n    - --max-model-len\n    - "4096"\n  ports: []',
        'image: vllm/vllm-openai\nargs: ["--model", "example/m", "-tp", "2", "--max-model-len", "4096"]',
        "services:\n  chat:\n    image: vllm/vllm-openai\n    command: >\n      --model example/m -tp 2\n      --max-model-len 4096\n    ipc: host",
        "services:\n  chat:\n    command: --model example/m -tp 2 --max-model-len 4096",
        "- args:\n  - vllm serve example/m -tp 2 --max-model-len 4096\n  command:\n  - sh\n  - -c\n- command: [nginx]",
        "- command: [nginx]\n- name: b\n  args:\n  - example/m\n  - -tp=2\n# - --enforce-eager\n  - --max-model-len=4096\n  command: [vllm, serve]",
        "        - name: vllm\n          image: vllm/vllm-openai:v0.11.0    \n          command: [vllm, serve, example/m]\n"
        "          args:\n            - -tp=2\n            - --max-model-len=4096           \n          ports:\n",
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_command_before_or_after_the_error(command, order):
    launch = launch_of("\n".join([command, torch_oom()][::order]))
    assert (launch.model, launch.flags) == ("example/m", {"--tensor-parallel-size": "2", "--max-model-len": "4096"})


@pytest.mark.parametrize(
    "text",
    [
        logged("Scale-out is off. Restart vllm serve with --enable-scale-out to enable it."),
        "usage: vllm serve [model_tag] [options]",
        "$ vllm bench serve --model example/m --num-prompts 9",
    ],
)
def test_talk_of_a_command_is_no_command(text):
    assert launch_of(f"{text}\n{torch_oom()}").argv is None


def test_variables_that_bear_on_memory_are_kept():
    launch = launch_of(
        "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\nexport HF_TOKEN=x\nCUDA_VISIBLE_DEVICES=1 vllm serve a/b"
    )
    assert launch.env == {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "CUDA_VISIBLE_DEVICES": "1"}


def test_a_command_that_was_cut_off_may_have_had_more_flags():
    assert not launch_of("vllm serve a/b --enforce-eager \\").flags_complete


def test_each_start_of_a_shell_session_has_its_own_command():
    session = "".join(
        f"$ vllm serve example/chat-8b --port {n}\n" + logs.start(n * 60) + logs.refusal(n * 60 + 9) for n in (1, 2)
    )
    assert [run.launch.argv[-1] for run in read(session)[0]] == ["1", "2"]


def test_a_command_that_the_log_contradicts_is_left_out():
    launch = launch_of(
        serving() + "I also tried:\nvllm serve example/chat-8b --gpu-memory-utilization 0.5 --enforce-eager"
    )
    assert (launch.argv, launch.flags.get("--enforce-eager")) == (None, None)


def test_nvidia_smi():
    [run], _ = read(FREE_CHECK, SMI)
    assert [(gpu.name, gpu.used_bytes, gpu.total_bytes) for gpu in run.gpus] == [
        ("NVIDIA A10", 4 * MIB, 23028 * MIB),
        ("NVIDIA A10", 20100 * MIB, 23028 * MIB),
    ]
    assert [(each.pid, each.owner, each.used_bytes) for each in run.gpus[1].processes] == [
        (3100, "leftover", 20000 * MIB),
        (900, "other", 90 * MIB),
    ]
    assert read(serving() + SMI)[0][0].gpus[1].processes[0].owner == "vllm"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("reason", "code", "event", "kind"),
    [
        ("OOMKilled", 137, "", "host_oom_kill"),
        ("Error", 137, PROBE_KILL, "probe_kill"),
        ("Error", 137, "", "process_died"),
    ],
)
def test_kubectl_describe_tells_how_a_silent_log_ended(reason, code, event, kind, order):
    [run], _ = read(
        *[logged("Starting to load model example/chat-8b..."), DESCRIBED.format(reason=reason, code=code, event=event)][
            ::order
        ]
    )
    [failure] = saved_failures(run)
    assert (failure.kind, failure.stage, failure.figures.exit_status) == (kind, "weights", -9)
    assert run.host.cgroup_limit_bytes == 12 * GIB
    assert (run.launch.flags["--max-model-len"], run.launch.version) == ("4096", "0.11.0")
    assert run.launch.env == {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert "hunter" not in repr(run)


@pytest.mark.parametrize(
    ("log", "reason", "kinds"),
    [
        (logs.engine_crash(error="RuntimeError: Connection reset by peer"), "OOMKilled", ["host_oom_kill"]),
        (crash(), "OOMKilled", ["gpu_allocation"]),
        (logs.SHUTDOWN, "Error", []),
    ],
    ids=["another error", "a memory error", "a slow stop"],
)
def test_a_kill_is_weighed_against_what_the_log_says(log, reason, kinds):
    found = logs.failures(serving() + log, DESCRIBED.format(reason=reason, code=137, event=""))
    assert [failure.kind for failure in found] == kinds


def test_kubectl_describe_adds_nothing_to_an_error_or_a_clean_exit():
    assert (
        only_failure(serving() + crash(), DESCRIBED.format(reason="Error", code=137, event="")).kind == "gpu_allocation"
    )
    assert failures(serving() + SHUTDOWN, DESCRIBED.format(reason="Completed", code=0, event="")) == []


def test_the_kernel_explains_a_death():
    died = logged("Worker proc VllmWorker-0 died unexpectedly", 100, level="ERROR")
    kernel = (
        "[ 90.000001] memory: usage 8388608kB, limit 8388608kB, failcnt 9\n"
        "[ 90.000002] Memory cgroup out of memory: Killed process 50 (VLLM::Worker_TP) total-vm:9kB, anon-rss:7340032kB\n"
    )
    failure = only_failure(serving() + died + logs.engine_crash(error="RuntimeError: cancelled"), kernel)
    assert (failure.kind, failure.serving) == ("host_oom_kill", True)
    assert (failure.figures.host_used_bytes, failure.figures.host_limit_bytes) == (7 * GIB, 8 * GIB)


def test_the_files_of_ranks_and_nodes_are_one_failure():
    second_node = logs.start(1) + logs.sized(21) + logs.rank_crash(2)
    [run], _ = read(logs.rank_crash(1), second_node, serving() + crash())
    [failure] = run.failures
    assert (failure.gpus, failure.serving) == ([0, 1, 2], True)
    assert len({evidence.source for evidence in failure.evidence}) == 3


def test_a_log_split_by_rotation_is_one_run_in_any_order():
    [run], _ = read(logs.stats(60) + crash(), serving())
    assert (len(run.failures), run.memory.kv_tokens) == (1, 40960)


def test_separate_runs_stay_apart_and_are_put_in_order():
    later = logs.start(110) + logs.sized(120) + logs.refusal(126)
    assert [each.kind for each in failures(later, serving() + crash())] == ["gpu_allocation", "context_too_long"]
    assert len(read(serving() + crash(), serving(1, model="example/other"))[0]) == 2


def test_pastes_without_stamps_merge_only_if_they_could_be_one_failure():
    assert (
        len(failures(torch_oom(0), torch_oom(1), "RuntimeError: Worker failed with error 'CUDA out of memory.'")) == 1
    )
    assert len(failures(torch_oom(), torch_oom(wanted="2.00 GiB"), logs.CONTEXT_ERROR)) == 3

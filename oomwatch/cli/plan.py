"""`oomwatch plan`: will this command line start, and what can it hold?"""

import os
from pathlib import Path

import click

from oomwatch.advice.replay import rehearse_command
from oomwatch.cli.options import concurrency_option, context_option, data_dir_option, format_option, option
from oomwatch.cli.output import wants_color, write_result
from oomwatch.cli.plan_input import gather
from oomwatch.cli.plan_manifest import gather_manifest, read_manifest
from oomwatch.engine.cards import gpu_from_text
from oomwatch.engine.docker_limits import parse_size
from oomwatch.engine.version import parse_version
from oomwatch.memory.host import Host
from oomwatch.plan.planner import is_too_close, make_plan
from oomwatch.records.errors import UserError
from oomwatch.records.units import MIB
from oomwatch.report.plan import render_plan


def _size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    size = parse_size(text or "")
    if text is not None and (size or 0) < MIB:
        raise click.BadParameter(f"expected a size with its unit, such as 64GiB, not {text[:40]!r}")
    return size


@click.command(
    "plan",
    short_help="Tell whether a vLLM command will start, and what it can hold.",
    context_settings={"allow_interspersed_args": False},
)
@option("--gpu-memory", metavar="SIZE|CARD", help="Each GPU's size (24GiB) or name (A10). Default: this machine's.")
@option("--vllm-version", metavar="VERSION", help="Default: that of the log or image, else installed, else newest.")
@option("--from", "from_", metavar="LOG|ID", help="Start from a real server's figures: its log, or an incident.")
@context_option("Find the flags for requests this long.")
@concurrency_option("... and this many at once.")
@option("--host-memory", metavar="SIZE", callback=_size, help="The RAM it may use. Default: the container's limit.")
@option("--shm-size", metavar="SIZE", callback=_size, help="The size of /dev/shm. Default: the container's.")
@option("--workload", metavar="NAME", help="Which of a manifest's servers to plan.")
@option("--model-dir", metavar="DIR", help="A copy of the model's config, where the command's path is elsewhere.")
@option("--strict", is_flag=True, help="Exit 1 unless the server is sure to start, serve and reach the goal.")
@option("--hf-token", metavar="TOKEN", help="Hugging Face token for a gated model. Default: HF_TOKEN.")
@data_dir_option()
@format_option("text", "json")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- vllm serve MODEL ...")
def command(
    gpu_memory: str | None,
    vllm_version: str | None,
    from_: str | None,
    context: int | None,
    concurrency: int | None,
    host_memory: int | None,
    shm_size: int | None,
    workload: str | None,
    model_dir: str | None,
    strict: bool,
    hf_token: str | None,
    data_dir: Path,
    format_: str,
    words: tuple[str, ...],
) -> int:
    """Tell whether a vLLM command will start, where the memory will go, and what the server can hold.

    MODEL is a folder or a Hugging Face name; only its config.json and safetensors headers are read. The command may
    be a `docker run`, vLLM's YAML config, or a Kubernetes manifest (- for standard input). With --from, give only the
    flags to change. Exits 1 if the server won't start.
    """
    if vllm_version is not None and parse_version(vllm_version) is None:
        raise UserError(f"--vllm-version needs a version such as 0.19.0, not {vllm_version[:40]!r}")
    if hf_token:
        os.environ["HF_TOKEN"] = hf_token
    gpu = None if gpu_memory is None else gpu_from_text(gpu_memory)
    if from_ is not None:
        from oomwatch.cli.plan_what_if import gather_what_if

        inputs = gather_what_if(from_, data_dir, list(words), gpu, vllm_version, model_dir)
    elif (documents := read_manifest(list(words))) is not None:
        inputs = gather_manifest(documents, workload, gpu, vllm_version, model_dir)
    else:
        inputs = gather(list(words), gpu, vllm_version, model_dir)
    model, host = inputs.model, Host(host_memory or inputs.host.ram_bytes, shm_size or inputs.host.shm_bytes)
    plan = make_plan(model, context, concurrency, host)
    plan.notes += inputs.notes
    if is_too_close(plan) and not plan.launch.embedded:
        # A saved start's GPU may not be this machine's.
        size = (
            f"{model.setup.total_bytes // MIB}MiB"
            if (from_ or plan.launch.container) and model.setup.total_bytes
            else None
        )
        given = {"--gpu-memory": gpu_memory or size, "--context": context, "--concurrency": concurrency}
        options = [str(word) for name, value in given.items() if value for word in (name, value)]
        plan.rehearse = rehearse_command(plan.launch, options)
    write_result(render_plan(plan, format_, wants_color()))
    falls_short = not plan.fits or plan.serves is False or (plan.goal is not None and not plan.goal.reached)
    return int(plan.fits is False or (strict and falls_short))

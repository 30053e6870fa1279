"""Everything on one GPU but the KV pool, estimated from the model's shape and the flags."""

from dataclasses import dataclass, replace

from oomwatch.engine.kv_cache import KvLayout, kv_bytes_per_token, kv_layout
from oomwatch.engine.weights import embedding_bytes, quantization_of, takes_media, weight_bytes
from oomwatch.memory.activations import activation_peak, first_start_bytes, sampler_bytes, workspace_bytes
from oomwatch.memory.figure import Figure, estimate
from oomwatch.memory.overheads import context_size, graph_size, non_torch_size, stranded_size
from oomwatch.memory.serving import sizing_step_bytes
from oomwatch.memory.setup import Setup
from oomwatch.records.launch import Launch
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import MIB


@dataclass(frozen=True, slots=True)
class Parts:
    weights: Figure
    # The peaks of the memory profile, and of the warm-up after it.
    activation: Figure
    warm_up: Figure
    non_torch: Figure
    context: Figure
    cuda_graph: Figure
    other_processes: Figure
    # Outside the budget.
    unattributed: Figure
    # What the other processes took only after the pool was sized.
    late_bytes: int = 0
    # What a measured pool had beyond the budget's formula.
    pool_offset_bytes: int = 0


def estimate_parts(setup: Setup, stage: range) -> Parts:
    neighbours = setup.gpu.other_bytes if setup.gpu and not setup.gpu_freed else None
    activation = activation_peak(setup, stage)
    return Parts(
        weights=_weights(setup, stage),
        activation=activation,
        warm_up=_warm_up_peak(setup, stage, activation.size - first_start_bytes(setup, stage)),
        non_torch=non_torch_size(setup),
        context=context_size(setup.launch, setup.gpu, setup.shape.experts is not None),
        cuda_graph=graph_size(setup, stage),
        other_processes=Figure(neighbours or 0, measured=neighbours is not None),
        unattributed=stranded_size(setup),
    )


def layout_of(setup: Setup, stage: range) -> KvLayout:
    layout = kv_layout(setup.shape, setup.settled, stage=stage)
    draft = _draft(setup)
    if draft is None or stage.stop < setup.shape.layers:
        return layout
    # The draft's layers join the groups, so every block grows.
    extra = kv_bytes_per_token(draft, _draft_launch(setup)) * min(group.block_tokens for group in layout.groups)
    return replace(layout, block_bytes=layout.block_bytes + extra)


def _warm_up_peak(setup: Setup, stage: range, profiled: int) -> Figure:
    """The sampler runs once more. Before it sizes an extensible pool, vLLM runs real steps instead."""
    if stage.stop < setup.shape.layers or setup.is_v0:
        return Figure(0)
    if setup.rules.extensible:
        size = sizing_step_bytes(setup) + workspace_bytes(setup)
        return estimate(size, 0.2 * size)
    size = sampler_bytes(setup) + workspace_bytes(setup)
    if size > 0.7 * profiled:
        # Where the sampler made the peak, what is kept beside it is needed too.
        size = max(size, profiled)
    return estimate(size, 0.15 * size)


def _weights(setup: Setup, stage: range) -> Figure:
    shape = setup.shape
    size = weight_bytes(shape, setup.launch, stage)
    quantization = quantization_of(shape, setup.launch)
    if shape.weight_doubts and not shape.checkpoint:
        share = 0.25
    elif quantization and quantization.method == "mxfp4":
        # Each kernel pads the experts in its own way.
        share = 0.025
    else:
        share = 0.003 if shape.checkpoint else 0.015 if quantization else 0.004
    # An unknown quantization may leave as little as 4 of 16 bits.
    unknown = quantization is None and (shape.unknown_quantization or has_unknown_method(setup))
    slack = 0.75 * size if unknown and not (shape.checkpoint and shape.checkpoint.layers.packed_bytes) else 0
    error = size * share + 32 * MIB
    if shape.encoder and not shape.checkpoint and takes_media(shape, setup.launch):
        error += 0.2 * shape.encoder.parameters * setup.element_bytes / setup.tensor
    draft = _draft_bytes(setup) if stage.stop == shape.layers else 0
    return estimate(size + draft, error + 0.3 * draft, slack)


def has_unknown_method(setup: Setup) -> bool:
    asked = setup.launch.flags.get("--quantization", "None") != "None"
    return asked and quantization_of(setup.shape, setup.launch) is None


def _draft(setup: Setup) -> ModelShape | None:
    """A next-token head is one more layer of the model's last kind."""
    if setup.draft or not setup.drafts_with_a_head:
        return setup.draft
    experts = setup.shape.experts and replace(setup.shape.experts, layers=(0,))
    return replace(setup.shape, layers=1, layer_kinds=(), experts=experts, encoder=None, checkpoint=None)


def _draft_bytes(setup: Setup) -> float:
    draft, launch = _draft(setup), _draft_launch(setup)
    if draft is None:
        return 0
    layers = range(draft.layers)
    # A head shares the model's embeddings and positions; a whole draft model brings its own.
    if setup.drafts_with_a_head and not setup.stand_in:
        draft = replace(draft, position_elements=0)
        return weight_bytes(draft, launch, layers) - embedding_bytes(draft, launch, layers)
    return weight_bytes(draft, launch, layers)


def _draft_launch(setup: Setup) -> Launch:
    inherited = ("--tensor-parallel-size", "--dtype", "--kv-cache-dtype")
    given = setup.launch.flags | setup.launch.resolved
    return replace(setup.launch, flags={flag: given[flag] for flag in inherited if flag in given}, resolved={})

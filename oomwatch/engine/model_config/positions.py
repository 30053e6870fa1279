"""How long a context a model takes, and the tables of positions that come with it."""

from oomwatch.engine.model_config.families import LEARNED_POSITIONS, NO_POSITION_TABLE
from oomwatch.engine.model_config.section import Section

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
# These scale within `max_position_embeddings`; the others multiply it.
_WITHIN = ("llama3", "longrope", "su")


def read_limits(config: Section) -> tuple[int | None, int | None]:
    """The longest context that vLLM accepts, and its default where that is shorter."""
    lengths = [length for key in _LENGTH_KEYS if (length := config.count(key))]
    # Command-R's config has both, and this one wins.
    longest = config.count("model_max_length") or min(lengths, default=0)
    if not longest:
        return None, None
    rope = _rope(config)
    if not config.family.startswith("gemma3"):
        longest = _scaled(rope, longest)
    if rope.text("rope_type", "type") in ("longrope", "su"):
        return longest, config.count("original_max_position_embeddings") or None
    return longest, None


def read_position_elements(config: Section, hidden: int, head_size: int) -> int:
    positions, rope = config.count(*_LENGTH_KEYS), _rope(config)
    if config.family in LEARNED_POSITIONS:
        return positions * hidden
    if NO_POSITION_TABLE.fullmatch(config.family) or config.text("position_embedding_type") == "nope":
        return 0
    share = config.number("partial_rotary_factor", "rotary_pct") or rope.number("partial_rotary_factor") or 1
    width = config.count("qk_rope_head_dim", "rotary_dim") or int(head_size * min(share, 1))
    # Video positions run past the text's, so multimodal rotary tables are four times as long.
    rows = _scaled(rope, positions) * (4 if rope.has("mrope_section") else 1)
    # Gemma's sliding layers have a table of their own. Gemma 4's other one is as wide as a whole head.
    sliding = positions * head_size if config.family.startswith(("gemma3", "gemma4")) else 0
    return rows * config.count("global_head_dim", default=width) + sliding


def _rope(config: Section) -> Section:
    rope = config.section("rope_scaling", "rope_parameters")
    return rope.section("full_attention") if rope.has("full_attention") else rope


def _scaled(rope: Section, positions: int) -> int:
    kind = rope.text("rope_type", "type")
    if kind in _WITHIN:
        return positions
    if kind.endswith("yarn"):
        positions = rope.count("original_max_position_embeddings", default=positions)
    return int(positions * min(rope.number("factor") or 1, 2**16))

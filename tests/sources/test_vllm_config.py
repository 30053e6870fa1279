from oomwatch.engine.flags import effective, effective_mapping
from oomwatch.records.launch import Launch
from oomwatch.sources.vllm_config import with_config_file


def test_a_file_may_use_a_flags_other_names(tmp_path):
    (tmp_path / "c.yaml").write_text("device_memory_utilization: 0.5\nspec-model: d\nspec-tokens: 2\n")
    launch = with_config_file(Launch(flags={"--config": str(tmp_path / "c.yaml"), "--spec-tokens": "3"}))
    assert effective(launch, "--gpu-memory-utilization") == "0.5"
    assert effective_mapping(launch, "--speculative-config") == {"model": "d", "num_speculative_tokens": 3}

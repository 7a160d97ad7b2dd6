"""Continuous batching gives each request the tokens that it gets alone."""

from unittest import mock

import pytest
import transformers
from dropin_models import decoder_twins, tokens
from support import needs
from transformers import GenerationConfig

from causal_attention._backends import cpu


@needs("continuous batching")
@pytest.mark.filterwarnings("error:.*causal_attention")
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "gemma2", "gpt_oss", "deepseek_v3"]
)
def test_generate_batch(family):
    ours, eager = decoder_twins(family)
    prompts = [tokens(1, length, seed=length) for length in (3, 40, 17, 1)] + [
        tokens(1, 50, seed=40)
    ]
    settings = {
        "generation_config": GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            page_size=8, num_blocks=128, max_batch_tokens=24
        ),
    }
    with mock.patch.object(cpu, "forward", side_effect=cpu.forward) as forward:
        results = ours.generate_batch(
            [x[0].tolist() for x in prompts], progress_bar=False, **settings
        )
    alone = [eager.generate(x, max_new_tokens=12)[0, -12:].tolist() for x in prompts]
    assert [result.generated_tokens for result in results.values()] == alone
    in_pages = [call.args[2].placement is not None for call in forward.call_args_list]
    assert in_pages and any(in_pages) == (family not in ("mistral", "deepseek_v3"))

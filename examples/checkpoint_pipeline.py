"""A real checkpoint through `pipeline`. It downloads distilbert/distilgpt2 (350 MB).

python examples/checkpoint_pipeline.py
"""

from transformers import pipeline

import causal_attention.transformers

causal_attention.transformers.register()

for name in ("causal_attention", "eager"):
    write = pipeline(
        "text-generation", "distilbert/distilgpt2", model_kwargs={"attn_implementation": name}
    )
    (result,) = write("The fastest way to cross the river", max_new_tokens=12, do_sample=False)
    print(repr(result["generated_text"]))

"""A real checkpoint through `pipeline`. It downloads distilbert/distilgpt2 (350 MB).

python examples/checkpoint_pipeline.py
"""

from transformers import pipeline

from causal_attention.transformers import enable

write = pipeline("text-generation", "distilbert/distilgpt2")
for is_ours in (False, True):
    if is_ours:
        enable(write.model)
    (result,) = write("The fastest way to cross the river", max_new_tokens=12, do_sample=False)
    print(repr(result["generated_text"]))

"""Reads a long document once, saves the cache, and asks several questions about it."""

import pydoc_data.topics
import tempfile
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from causal_attention.transformers import Cache, enable

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = pydoc_data.topics.topics["execmodel"][:6000]
QUESTIONS = ["What is a block?", "When is a NameError raised?", "What does global do?"]

model = enable(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"))
tokenizer = AutoTokenizer.from_pretrained(NAME)


def ask(question: str, cache: Cache, new_tokens: int = 24) -> None:
    chat = [{"role": "user", "content": f"{DOCUMENT}\n\n{question}"}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    start = time.perf_counter()
    # The cache is cut back to the tokens that it shares with this prompt: the document.
    tokens = model.generate(**prompt, cache=cache, max_new_tokens=new_tokens)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"{time.perf_counter() - start:.1f} s  {question or '(reading)'}  {answer!r}")


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "document.safetensors")
    cache = Cache(model.config)
    ask("", cache, new_tokens=1)
    cache.save(path)

    cache = Cache.load(path)  # perhaps in another process, on another day
    for question in QUESTIONS:
        ask(question, cache)

"""Tunes a real checkpoint on packed text with `Trainer`, which needs accelerate.

    python examples/checkpoint_trainer.py

It downloads distilbert/distilgpt2 (350 MB).
"""

import tempfile

import transformers

import causal_attention.transformers

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A query looks at the keys before it.",
    "Packed documents share a row, and never see each other.",
    "No token is spent on padding.",
]

causal_attention.transformers.register()
model = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, attn_implementation="causal_attention"
)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder, num_train_epochs=4, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(
        model,
        settings,
        # With the lengths, documents stay apart whether or not the model keeps a cache.
        data_collator=transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True),
        train_dataset=[{"input_ids": tokenizer(text).input_ids} for text in TEXTS],
    )
    before = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    trainer.train()
    after = trainer.evaluate(trainer.train_dataset)["eval_loss"]
print(f"loss from {before:.2f} to {after:.2f}")

"""Whisper transcribes on our kernel. It downloads openai/whisper-tiny (150 MB).

    python examples/activate_whisper.py [SPEECH.wav]

The file is 16-bit mono at 16 kHz, of up to 30 seconds. Without one, Whisper hears silence.
"""

import sys
import wave

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from causal_attention import compat

sound = np.zeros(16_000)
if sys.argv[1:]:
    with wave.open(sys.argv[1]) as file:
        if file.getparams()[:3] != (1, 2, 16_000):
            sys.exit(f"{sys.argv[1]} is not 16-bit mono at 16 kHz")
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15

processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
with compat.activate() as activation:
    tokens = model.generate(features, max_new_tokens=200)
print(processor.batch_decode(tokens, skip_special_tokens=True)[0])
print(f"served {activation.served} calls")

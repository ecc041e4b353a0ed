"""The real SmolVLM, on a photograph that comes with scikit-learn."""

import pytest
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from scripts.benchmarks.images import MODEL, photograph
from scripts.benchmarks.models import checkpoint
from sharkrun import Engine, Sampling
from tests.images.models import chat
from tests.support import exported

pytestmark = pytest.mark.slow


def test_smolvlm_at_f32_gives_transformers_greedy_tokens():
    messages = chat(photograph(), "Describe this picture.")
    with Engine.load(exported(MODEL, weights="f32", kv="f32")) as engine:
        reply = engine.chat(messages, Sampling(temperature=0, max_tokens=32, logprobs=0))
    print(reply.text)

    folder = checkpoint(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = processor([Image.open(photograph())], text, return_tensors="pt")
    assert reply.result.prompt_token_ids == inputs["input_ids"][0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    want = model.generate(**inputs, do_sample=False, max_new_tokens=32)
    assert reply.result.choices[0].token_ids == want[0, inputs["input_ids"].shape[1] :].tolist()

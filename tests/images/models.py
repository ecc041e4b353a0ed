"""A small random model of each family that takes images, and transformers' answers for it."""

import base64
import copy
import functools
import io
import types
from importlib import import_module

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from tests import families
from tests.support import scratch, shared

# Tokens 256 and up. Each family's processor knows its own by these names.
_SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<boi>", "<eoi>", "<|video|>"]
IMAGE, _, _, BOI, EOI, VIDEO = range(256, 262)
_SIGLIP = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "patch_size": 3}
_TEMPLATE = (
    "{% for m in messages %}[{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}]{% endfor %}"
)


def _text(family, **changes):
    return copy.deepcopy(families.SIZES | families.FAMILIES.get(family, {}) | changes)


def _smolvlm():
    config = {"text_config": _text("llama", model_type="llama", pad_token_id=0), "pad_token_id": 0}
    config |= {"vision_config": _SIGLIP | {"image_size": 20}, "scale_factor": 2}
    processor = {"size": {"longest_edge": 50}, "max_image_size": {"longest_edge": 20}}
    return config, processor, "<image>"


def _gemma3():
    config = {"text_config": _text("gemma3_text"), "mm_tokens_per_image": 36}
    config |= {"vision_config": _SIGLIP | {"image_size": 36}}
    config |= {"boi_token_index": BOI, "eoi_token_index": EOI, "image_token_index": IMAGE}
    return config, {"size": {"height": 36, "width": 36}}, "<boi>"


def _qwen3_5():
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
    rope |= {"mrope_section": [4, 3, 2], "mrope_interleaved": True}
    text = _text("qwen3_5_text", rope_parameters=rope, partial_rotary_factor=0.75)
    vision = {"depth": 2, "hidden_size": 24, "intermediate_size": 40, "num_heads": 2}
    vision |= {"patch_size": 3, "num_position_embeddings": 25}
    config = {"text_config": text, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
    config |= {"vision_config": vision | {"out_hidden_size": text["hidden_size"]}}
    processor = {"patch_size": 3, "size": {"shortest_edge": 144, "longest_edge": 1600}}
    return config | {"video_token_id": VIDEO}, processor, "<boi><image><eoi>"


def _gemma4():
    vision = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 140}
    vision |= {"pooling_kernel_size": 2, "use_clipped_linears": True, "standardize": True}
    text = _text("gemma4_text", use_bidirectional_attention="vision", pad_token_id=3)
    config = {"text_config": text, "vision_config": vision, "video_token_id": VIDEO}
    config |= {"boi_token_id": BOI, "eoi_token_id": EOI}
    return config, {"patch_size": 3, "pooling_kernel_size": 2, "max_soft_tokens": 70}, "<image>"


# By model type: its settings, the module of its image processor, and that of its processor.
FAMILIES = {
    "idefics3": (_smolvlm, "idefics3", "idefics3"),
    "smolvlm": (_smolvlm, "smolvlm", "idefics3"),  # Its own needs a video library.
    "gemma3": (_gemma3, "gemma3", "gemma3"),
    "qwen3_5": (_qwen3_5, "qwen2_vl", "qwen3_vl"),
    "gemma4": (_gemma4, "gemma4", "gemma4"),
}


def _class_in(package, module, ending):
    found = import_module(f"transformers.models.{package}.{module}_{package}")
    (name,) = [name for name in found.__all__ if name.endswith(ending)]
    return getattr(found, name)


def image_processor(family, **settings):
    return _class_in(FAMILIES[family][1], "image_processing_pil", "Pil")(**settings)


def _tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {char: number for number, char in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer.add_special_tokens(_SPECIAL + tiles)
    return tokenizer


@functools.cache
def saved(family):
    """Gives a checkpoint's folder, its model and its image processor."""
    settings, processor_settings, placeholder = FAMILIES[family][0]()
    settings = settings if family == "gemma3" else settings | {"image_token_id": IMAGE}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = families.randomised(transformers.AutoModelForImageTextToText.from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith(("std_bias", "std_scale")):
            buffer.normal_(0.5)
        elif name.endswith(("put_min", "put_max")) and "v_proj" not in name:  # Those stay infinite.
            buffer.copy_(buffer.sign() * (1 + torch.rand(())))
    folder = scratch()
    model.save_pretrained(folder)
    processor = image_processor(family, **processor_settings)
    processor.save_pretrained(folder)
    _tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PICTURE", placeholder))
    return folder, model, processor


def bundle(family, target="cpu", weights="f32", kv="f32", **options):
    def make(vmfb):
        export(ExportOptions(str(saved(family)[0]), target, weights, kv, **options), vmfb)

    return shared(("images", family, target, weights, kv, options), make)


def picture(width, height, seed=0):
    """Smooth colours with some noise, so that both the filter and each patch's place matter."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((width, height))
    noise = rng.integers(-30, 30, (height, width, 3))
    return Image.fromarray((np.asarray(coarse) + noise).clip(0, 255).astype(np.uint8))


def encoded(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def chat(*contents):
    """A user's message of texts and pictures."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in contents
    ]
    return [{"role": "user", "content": parts}]


def reference_inputs(family, *contents):
    """Gives the prompt's tokens and the model's other arguments, from transformers' processors."""
    _, _, processor = saved(family)
    pictures = [each for each in contents if not isinstance(each, str)]
    is_tiled = FAMILIES[family][2] == "idefics3"
    options = {"return_row_col_info": True} if is_tiled else {}
    inputs = processor(images=[pictures], return_tensors="pt", **options)
    # A whole processor also wants ones for video and audio, which need torchvision.
    marks = types.SimpleNamespace(
        image_processor=processor,
        image_token="<image>",
        image_seq_len=9,
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        boi_token="<boi>",
        eoi_token="<eoi>",
        full_image_sequence=f"\n\n<boi>{'<image>' * 36}<eoi>\n\n",
    )
    expand = _class_in(FAMILIES[family][2], "processing", "Processor").replace_image_token
    around = "<boi>{}<eoi>" if family == "qwen3_5" else "{}"
    expanded = (around.format(expand(marks, inputs, index)) for index in range(len(pictures)))
    text = "".join(each if isinstance(each, str) else next(expanded) for each in contents)
    unused = "rows", "cols", "num_crops", "num_soft_tokens_per_image"
    arguments = {name: value for name, value in inputs.items() if name not in unused}
    return _tokenizer().encode(f"[{text}]").ids, arguments


def reference_logprobs(family, prompt, arguments, new):
    """From transformers: a row for each of the new tokens."""
    tokens = torch.tensor([[*prompt, *new[:-1]]])
    kinds = (tokens == IMAGE).long()
    if family in ("gemma3", "qwen3_5", "gemma4"):
        name = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        arguments = arguments | {name: kinds}
    with torch.no_grad():
        logits = saved(family)[1](input_ids=tokens, **arguments, use_cache=False).logits
    return logits[0, -len(new) :].log_softmax(-1)

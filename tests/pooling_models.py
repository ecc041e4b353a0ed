"""Small random embedders and rerankers, with sentence-transformers' files, and their references."""

import functools
import json
import string

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from sharkrun.export.options import ExportOptions
from tests.support import scratch, shared

_SIZES = {"vocab_size": 120, "hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 50, "max_position_embeddings": 180, "pad_token_id": 1}
_NO_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id"))
_DECODER = _SIZES | _NO_TOKENS | {"num_key_value_heads": 1, "head_dim": 12}
_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "bert": _SIZES,
    "roberta": _SIZES | {"type_vocab_size": 1},
    "xlm-roberta": _SIZES | {"hidden_act": "gelu_new"},
    "mpnet": _SIZES | {"intermediate_size": 64},  # Whole blocks, which q8 rotates.
    "distilbert": {"vocab_size": 120, "dim": 36, "n_layers": 2, "n_heads": 2, "hidden_dim": 50},
    "modernbert": _SIZES | _NO_TOKENS | {"local_attention": 8, "classifier_pooling": "mean"},
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 9},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "gemma3_text": _DECODER | _LAYER_TYPES | {"sliding_window": 8},
}
CONFIGS["modernbert"] |= {"cls_token_id": 2, "sep_token_id": 3}
CONFIGS["gemma3_text"] |= {"use_bidirectional_attention": True}
CAUSAL = ("llama", "mistral", "qwen2", "qwen3")
PROMPTS = {"query": "find this: ", "document": ""}
MAX_LENGTH = 150
YES, NO = 7, 9
TEMPLATE = (
    "[CLS]{% for m in messages %}{{ {'system': 's', 'query': 'q', 'document': 'd'}[m.role] }}: "
    "{{ m.content }} {% endfor %}[SEP] so?"
)
TEXTS = ["a shark", "", "The whale [PAD] sings, and sings. " * 4, "x", "dolphins hunt in groups"]


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _tokenizer(has_types):
    """It spells each word letter by letter."""
    characters = string.ascii_lowercase + string.digits + ".,:?!"
    special = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
    pieces = [*special, *characters, *(f"##{each}" for each in characters)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]",
        "[CLS] $A [SEP] $B:1 [SEP]:1" if has_types else "[CLS] $A [SEP] [SEP] $B [SEP]",
        [("[CLS]", 2), ("[SEP]", 3)],
    )
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer,
        model_max_length=MAX_LENGTH,
        model_input_names=["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        **dict(zip(("unk_token", "pad_token", "cls_token", "sep_token"), special, strict=True)),
    )


def _save(model_type, auto_class, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type] | changes)
    model = auto_class.from_config(config).eval()
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name.lower() and name.endswith("weight")
        parameter.data = torch.randn_like(parameter) * 0.2 + is_gain
    folder = scratch()
    model.save_pretrained(folder)
    tokenizer = _tokenizer(has_types=model_type == "bert")
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


def _write_modules(folder, kinds):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, start=1))]
    modules = []
    for index, (path, kind) in enumerate(zip(paths, ["Transformer", *kinds], strict=True)):
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        kind = f"sentence_transformers.{package}.{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": kind})
    write(folder / "modules.json", modules)


def _write_overall(folder, model_type, **settings):
    settings |= {"model_type": model_type, "prompts": PROMPTS}
    write(folder / "config_sentence_transformers.json", settings)


class Embedder:
    """Pooling, a dense layer and normalisation. An encoder's pooling leaves the prompt out."""

    def __init__(self, model_type):
        self.folder, self._model, self.tokenizer = _save(model_type, transformers.AutoModel)
        self._is_causal = model_type in CAUSAL
        _write_modules(self.folder, ["Pooling", "Dense", "Normalize"])
        _write_overall(self.folder, "SentenceTransformer")
        write(self.folder / "sentence_bert_config.json", {"max_seq_length": MAX_LENGTH})
        flags = ["lasttoken"] if self._is_causal else ["mean_tokens", "cls_token"]
        pooling = {f"pooling_mode_{flag}": True for flag in flags}
        pooling |= {"word_embedding_dimension": 36, "include_prompt": False}
        write(self.folder / "1_Pooling/config.json", pooling)
        inputs = 36 * len(flags)
        dense = {"in_features": inputs, "out_features": 20, "bias": True}
        dense["activation_function"] = "torch.nn.modules.activation.Tanh"
        write(self.folder / "2_Dense/config.json", dense)
        tensors = {"linear.weight": torch.randn(20, inputs) / 9, "linear.bias": torch.randn(20) / 9}
        save_file(tensors, self.folder / "2_Dense/model.safetensors")

    @torch.no_grad()
    def reference(self, text, prompt=""):
        inputs = self.tokenizer(prompt + text, truncation=True, return_tensors="pt")
        skipped = len(self.tokenizer(prompt).input_ids) - 1 if prompt else 0
        x = self._model(**inputs).last_hidden_state[0, skipped:]
        pooled = x[-1] if self._is_causal else torch.cat([x[0], x.mean(0)])
        dense = load_file(self.folder / "2_Dense/model.safetensors")
        vector = (dense["linear.weight"] @ pooled + dense["linear.bias"]).tanh()
        return (vector / vector.norm()).numpy()


class Reranker:
    """A classifier with one label, and no file of sentence-transformers'."""

    def __init__(self, model_type):
        auto_class = transformers.AutoModelForSequenceClassification
        self.folder, self._model, self.tokenizer = _save(model_type, auto_class, num_labels=1)

    @torch.no_grad()
    def reference(self, query, document):
        inputs = self.tokenizer([query], [document], truncation=True, return_tensors="pt")
        return self._model(**inputs).logits.sigmoid().item()


class LogitReranker:
    """A language model that is asked through its chat template, as Qwen3-Reranker is."""

    def __init__(self, model_type):
        saved = _save(model_type, transformers.AutoModelForCausalLM)
        self.folder, self._model, self.tokenizer = saved
        _write_modules(self.folder, ["LogitScore"])
        _write_overall(self.folder, "CrossEncoder", default_prompt_name="query")
        tokens = {"true_token_id": YES, "false_token_id": NO}
        write(self.folder / "1_LogitScore/config.json", tokens)
        text = {"method": "forward", "method_output_name": "logits"}
        transformer = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
        transformer["modality_config"] = {"text": text, "message": text | {"format": "flat"}}
        write(self.folder / "sentence_bert_config.json", transformer)
        (self.folder / "chat_template.jinja").write_text(TEMPLATE)

    @torch.no_grad()
    def reference(self, query, document):
        texts = f"[CLS]s: {PROMPTS['query']} q: {query} d: {document}", "[SEP] so?"
        start, end = self.tokenizer(list(texts), add_special_tokens=False).input_ids
        logits = self._model(torch.tensor([start[: MAX_LENGTH - len(end)] + end])).logits[0, -1]
        return (logits[YES] - logits[NO]).sigmoid().item()


@functools.cache
def saved(kind, model_type):
    return kind(model_type)


def bundle(kind, model_type, target="cpu", **options):
    def make(vmfb):
        from sharkrun.export.pipeline import export

        export(ExportOptions(str(saved(kind, model_type).folder), target, **options), vmfb)

    return shared((kind.__name__, model_type, target, options), make)

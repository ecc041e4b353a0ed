"""Writes quantised checkpoints, as their makers' libraries do.

A *maker* has a `config`, and takes a float matrix. It returns the layer's tensors by the last part
of their names, and the f32 weights that they stand for. compressed-tensors and transformers do that
work themselves. AutoAWQ, AutoGPTQ and ModelOpt are too heavy to install, so they are imitated.
"""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def write_model(folder, model, maker):
    """Quantises the layers' projections, and gives `model` the weights that result."""
    tensors = {}
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.bfloat16().float()
        if name.endswith("_proj.weight"):
            parts, parameter.data = maker(parameter.data)
            tensors |= {name.replace("weight", part): tensor for part, tensor in parts.items()}
        else:
            tensors[name] = parameter.data.bfloat16()
    return write(folder, model.config.to_dict() | {"quantization_config": maker.config}, tensors)


class TransformersFp8:
    def __init__(self, **settings):
        config = FineGrainedFP8Config(**settings)
        self.config = json.loads(config.to_json_string(use_diff=False))
        self._quantiser = SimpleNamespace(quantization_config=config)

    def __call__(self, weight):
        made = Fp8Quantize(self._quantiser).convert({"x.weight": weight})
        parts = {name.removeprefix("x."): tensor for name, tensor in made.items()}
        return parts, Fp8Dequantize(self._quantiser)._dequantize_one(*made.values(), torch.float32)


class CompressedTensors:
    """One of the library's preset schemes, with scales from each group's extremes."""

    def __init__(self, preset, dtype=torch.bfloat16, **changes):
        from compressed_tensors import quantization
        from compressed_tensors.compressors.format import infer_module_format

        self._dtype = dtype
        self._scheme = scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
        self._format = infer_module_format(torch.nn.Linear, scheme).value
        config = quantization.QuantizationConfig(config_groups={"a": scheme}, format=self._format)
        self.config = config.model_dump(mode="json")

    def __call__(self, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        args = self._scheme.weights
        weight = weight.to(self._dtype)
        sides = {"tensor": weight.shape, "channel": (1, weight.shape[1])}.get(args.strategy)
        sides = sides or args.block_structure or (1, args.group_size)
        low, high = (
            sign * torch.max_pool2d(sign * weight[None], sides, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        state = {"weight": weight}
        overall = None
        if args.strategy == "tensor_group":
            overall = state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(low, high, args, overall)
        state |= {"weight_scale": scale, "weight_zero_point": zero}
        parts = BaseCompressor.get_value_from_registry(self._format).compress(state, self._scheme)

        # The library would round what it dequantises to the type of the scales.
        codes = parts.get("weight")
        if codes is None:
            codes = quantize(weight, scale, zero, args, global_scale=overall)
        return parts, dequantize(codes.float(), scale.float(), zero, args, global_scale=overall)


def packed_words(fields, bits):
    """Packs the last axis into i32 words, from their lowest bits up."""
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def rounded_to_fields(weight, bits, groups, is_symmetric):
    """Gives fields, and scales and zero points as [group][output], and what they stand for."""
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    scales = torch.stack([2 * each.abs().amax(1) for each in members]).div(2**bits - 1).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not is_symmetric:
        zeros += torch.randint(-2, 3, scales.shape)
        zeros[0, :2] = torch.tensor([0, 2**bits - 1])
    fields = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, 2**bits - 1)
    return fields, scales, zeros, ((fields - zeros[groups]) * scales[groups]).T


@dataclass
class Awq:
    group_size: int = 128

    @property
    def config(self):
        return {"quant_method": "awq", "bits": 4, "version": "GEMM", "group_size": self.group_size}

    def __call__(self, weight):
        groups = torch.arange(weight.shape[1]) // self.group_size
        fields, scales, zeros, values = rounded_to_fields(weight, 4, groups, is_symmetric=False)

        def pack(each):
            return packed_words(each.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)  # Evens, then odds.

        return {"qweight": pack(fields), "qzeros": pack(zeros), "scales": scales}, values


@dataclass
class Gptq:
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"

    @property
    def config(self):
        return {"quant_method": "gptq", **vars(self)}

    def __call__(self, weight, seed=0):
        """Layers that read the same activations have the same order, and so the same `seed`."""
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (inputs if self.group_size == -1 else self.group_size)
        if self.desc_act:
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
        fields, scales, zeros, values = rounded_to_fields(weight, self.bits, groups, self.sym)
        parts = {
            "qweight": packed_words(fields.T, self.bits).T,
            "qzeros": packed_words(zeros - int(self.checkpoint_format == "gptq"), self.bits),
            "scales": scales,
            "g_idx": groups.int(),
        }
        return parts, values


class ModelOptNvfp4:
    def __init__(self):
        self.config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

    def __call__(self, weight):
        groups = weight.unflatten(1, (-1, 16))
        overall = weight.abs().max() / (6 * 448)
        multipliers = (groups.abs().amax(-1) / (6 * overall)).to(torch.float8_e4m3fn)
        scales = (multipliers.float() * overall)[..., None]
        fields = ((groups / scales)[..., None] - E2M1).abs().argmin(-1)
        parts = {
            "weight": (fields[..., ::2] | fields[..., 1::2] << 4).flatten(1).byte(),
            "weight_scale": multipliers,
            "weight_scale_2": overall,
            "input_scale": torch.tensor(0.01),
        }
        return parts, (E2M1[fields] * scales).flatten(1)

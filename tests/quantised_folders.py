"""Writes tiny decoders as quantised Hugging Face folders. A writer returns the weights that it meant."""

import json

import numpy as np
import torch
from safetensors.torch import save_file


def save(folder, module, settings, pack, chosen=lambda name: name.endswith("proj.weight")):
    """`pack` gives a weight's tensors, by what replaces `weight` in their names, and their values."""
    module.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": settings, "architectures": [type(module).__name__]}
    (folder / "config.json").write_text(json.dumps(config))
    stored, meant = {}, {}
    for name, weight in module.state_dict().items():
        parts, meant[name] = (
            pack(weight) if chosen(name) else ({"weight": weight.half()}, weight.half().float())
        )
        stem, own = name.removesuffix("weight"), not chosen(name)
        stored |= {name if own else stem + end: part.contiguous() for end, part in parts.items()}
    save_file(stored, folder / "model.safetensors")
    return meant


def _words(fields, bits):
    """The last axis as a stream of bits, lowest first."""
    stream = np.unpackbits(fields.numpy().astype(np.uint8)[..., None], -1, bits, "little")
    packed = np.packbits(stream.reshape(*fields.shape[:-1], -1), -1, "little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def _rounded(weight, bits, group, symmetric, groups):
    random, half = torch.Generator().manual_seed(0), 2 ** (bits - 1)
    size = len(weight), weight.shape[1] // group
    scales = ((0.3 + 0.2 * torch.rand(size, generator=random)) / half).half()
    zeros = torch.full(size, half) if symmetric else half + torch.randint(-1, 2, size, generator=random)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2 * half - 1)
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(folder, module, bits=4, group=64, sym=True, desc_act=False, version="gptq"):
    def pack(weight):
        groups = torch.arange(weight.shape[1]) // group
        if desc_act:
            groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
        codes, zeros, scales, values = _rounded(weight, bits, group, sym, groups)
        parts = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - int(version == "gptq"), bits)}
        return parts | {"scales": scales.T, "g_idx": groups.int(), "bias": torch.zeros(len(weight))}, values

    settings = {"bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return save(folder, module, settings | {"quant_method": "gptq", "checkpoint_format": version}, pack)


def awq(folder, module, group=32):
    def interleaved(fields):
        return _words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def pack(weight):
        codes, zeros, scales, values = _rounded(
            weight, 4, group, False, torch.arange(weight.shape[1]) // group
        )
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return save(folder, module, settings, pack)


def fp8(folder, module, block):
    def pack(weight):
        size = [-(-length // block) for length in weight.shape]
        scales = 0.01 + 0.01 * torch.rand(size, generator=torch.Generator().manual_seed(0))
        spread = torch.kron(scales, torch.ones(block, block))[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    return save(folder, module, settings, pack)


def mxfp4(folder, module):
    """Random experts, whose values are left to transformers."""

    def pack(weight):
        random, size = torch.Generator().manual_seed(0), (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*size, 16), generator=random, dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": torch.randint(121, 125, size, generator=random).byte()}, None

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    save(folder, module, settings, pack, lambda name: name.endswith("_proj"))


def compressed(folder, module, scheme, **changes):
    """By compressed-tensors itself, with one of its preset schemes."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    preset = quantization.preset_name_to_scheme(scheme, ["Linear"])
    preset.weights = own = preset.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": preset}, ignore=["lm_head"])
    quantization.apply_quantization_config(module, config)
    for layer in (each for each in module.modules() if hasattr(each, "weight_scale")):
        down, across = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.unflatten(1, (across, -1)).unflatten(0, (down, -1))
        overall = None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = overall = generate_gparam(blocks.min(), blocks.max())
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own, overall)
        layer.weight_scale.data.copy_(scales.reshape(layer.weight_scale.shape))
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zeros.reshape(layer.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(module)
    compressor.compress_model(module)
    module.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(module)
    return {name: weight.float() for name, weight in module.state_dict().items()}

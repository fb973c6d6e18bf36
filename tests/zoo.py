"""Tiny random models.

Their weights are large, since near-uniform attention hides mask and position faults.
"""

import torch
import torch.nn.functional as F
from families import FAMILIES, POSITIONS, VOCABULARY  # noqa: F401
from torch import nn

CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% generation %}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def randomised(module):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                noise = 0.2 * torch.randn(tensor.shape, generator=generator)
                scale = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
                tensor.copy_(1 + noise.abs() if scale else noise)
    return module.eval()


def decoder(name):
    import transformers

    family, _, settings = FAMILIES[name]
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=1, pad_token_id=None, **settings
    )
    module = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    for path, weight in module.named_parameters():
        if path.endswith("A_log"):  # some of a recurrence's heads must remember for longer than a chunk
            weight.data -= torch.linspace(0, 5, len(weight)).reshape(-1, *[1] * (weight.ndim - 1))
    return module


def tokenizer():
    """Bytes as tokens, so that one character can span several."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    names += [f"word{index}" for index in range(VOCABULARY - len(names))]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def bert(vocabulary=50):
    import transformers

    config = transformers.BertConfig(
        vocab_size=vocabulary,
        hidden_size=40,
        num_attention_heads=2,
        intermediate_size=72,
        num_hidden_layers=2,
        max_position_embeddings=70,
    )
    return randomised(transformers.BertModel(config))


class Net(nn.Module):
    """`inputs` is what --input would say."""

    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)
        randomised(self)


class Mlp(Net):
    inputs = ("x=float32[batch:1..8,12]",)

    def __init__(self):
        super().__init__(first=nn.Linear(12, 20), second=nn.Linear(20, 20), third=nn.Linear(20, 5))

    def forward(self, x):
        return self.third(self.second(self.first(x).relu()).tanh())


class Skips(Net):
    """Tensors that outlive a stage, and an output that leaves early."""

    inputs = ("x=float32[batch:1..8,12]",)

    def __init__(self):
        super().__init__(**{f"f{index}": nn.Linear(12, 12) for index in range(1, 5)})

    def forward(self, x):
        a = self.f1(x)
        b = self.f2(a)
        return self.f4(self.f3(b)) + a, b


class Convolutions(Net):
    inputs = ("x=float32[batch:1..3,3,21,18]",)

    def __init__(self):
        super().__init__(
            stem=nn.Sequential(
                nn.Conv2d(3, 40, (5, 3), (2, 1), (2, 1)),
                nn.BatchNorm2d(40),
                nn.ReLU(inplace=True),
                nn.MaxPool2d(3, 2, 1),
            ),
            branch=nn.Sequential(
                nn.Conv2d(40, 40, 3, padding=2, dilation=2, bias=False), nn.BatchNorm2d(40), nn.SiLU()
            ),
            depthwise=nn.Sequential(
                nn.BatchNorm2d(40), nn.Conv2d(40, 40, 3, padding=1, groups=40), nn.ReLU6()
            ),
            grouped=nn.Sequential(
                nn.Conv2d(40, 8, 1, groups=4), nn.Hardswish(), nn.AvgPool2d(2, ceil_mode=True)
            ),
            line=nn.Conv1d(8, 7, 3, stride=2),
            head=nn.Sequential(
                nn.Flatten(), nn.Dropout(), nn.Linear(49, 6), nn.BatchNorm1d(6), nn.LogSoftmax(1)
            ),
        )

    def forward(self, x):
        x = self.stem(x)
        x = self.grouped(self.depthwise(F.gelu(x + self.branch(x))))
        return {"scores": self.head(self.line(x.flatten(2))), "pooled": F.adaptive_avg_pool2d(x, 1)}


class Residual(Net):
    """A ResNet of one block."""

    inputs = ("x=float32[batch:1..4,3,16,16]",)

    def __init__(self):
        super().__init__(
            stem=nn.Sequential(
                nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
            ),
            first=nn.Sequential(nn.Conv2d(16, 24, 3, padding=1), nn.ReLU()),
            second=nn.Sequential(nn.Conv2d(24, 16, 1, bias=False), nn.BatchNorm2d(16)),
            head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.second(self.first(x))).relu())


class UNet(Net):
    """Its transposed convolution, group norm and upsampling have no rule, and go through torch.onnx."""

    inputs = ("image=float32[batch:1..3,2,16,16]",)

    def __init__(self):
        super().__init__(
            down=nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.LeakyReLU(0.1)),
            middle=nn.Conv2d(8, 12, 3, stride=2, padding=1),
            up=nn.ConvTranspose2d(12, 4, 2, stride=2),
            out=nn.Conv2d(24, 3, 1),
        )

    def forward(self, image):
        skip = self.down(image)
        low = self.middle(skip)
        return self.out(torch.cat([skip, self.up(low), F.interpolate(low, scale_factor=2)], 1)).sigmoid()


class Attentions(Net):
    """Spelled out, causal, and across two lengths under a mask that hides every key from some queries."""

    inputs = (
        "x=float32[batch:1..3,length:1..40,24]",
        "memory=float32[batch,keys:1..50,24]",
        "keep=bool[batch,length,keys]",
    )

    def __init__(self):
        super().__init__(
            qkv=nn.Linear(24, 72),
            mix=nn.Linear(24, 24),
            kv=nn.Linear(24, 48),
            norm=nn.RMSNorm(24),
            out=nn.Linear(24, 9),
        )

    def forward(self, x, memory, keep):
        def heads(t):
            return t.unflatten(-1, (2, 12)).transpose(1, 2)

        q, k, v = map(heads, self.qkv(x).chunk(3, -1))
        order = torch.arange(x.shape[1])
        spelled = (q @ k.transpose(2, 3) / 3).masked_fill(order[:, None] < order, -torch.inf).softmax(-1) @ v
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = self.norm(self.mix((spelled + causal).transpose(1, 2).flatten(2)))
        keep = keep & (order[:, None] != 1)
        across = F.scaled_dot_product_attention(
            heads(x), *map(heads, self.kv(memory).split(24, -1)), keep[:, None]
        )
        return self.out(across.transpose(1, 2).reshape(x.shape))


class Assorted(Net):
    """Indexing, type promotion, reductions and sizes as values."""

    inputs = ("ids=int64[batch:1..4,length:3..9]", "x=float32[batch,length,6]")

    def __init__(self):
        super().__init__(
            table=nn.Embedding(17, 6),
            first=nn.Linear(6, 10),
            second=nn.Linear(10, 10),
            third=nn.Linear(10, 4),
        )

    def forward(self, ids, x):
        y = self.first(self.table(ids) * (ids > 3)[..., None] + x / x.shape[1])
        y = self.second(torch.where(y > 0, y.abs().sqrt(), 1 - y.exp()).clamp(min=-0.5))
        picked = y[torch.arange(y.shape[0]), -1] + y[:, 1:, :].amax(1) + y[:, -2:].sum(1) - F.silu(y[:, 0])
        z = self.third(torch.maximum(picked, y.mean(1)).pow(3))
        return F.pad(z, (1, 2), value=0.5)[:, ::2], z.argmax(1), ids + 1, z.mean(), y.cumsum(1)


class Lookups(Net):
    """Indices that are computed from an input, so that the runner cannot check them."""

    inputs = ("x=int64[batch:1..4,2]",)

    def __init__(self):
        super().__init__(first=nn.Embedding(10, 4), hashed=nn.Embedding(97, 4))

    def forward(self, x):
        return self.first(x[:, 0]) + self.hashed(x[:, 1] % 97)


class Overflow(Lookups):
    def forward(self, x):
        return self.hashed(x * 1000003 % 97)


class Padded(Net):
    inputs = ("x=float32[batch:1..3,length:1..9,8]", "padding=bool[batch,length]")

    def __init__(self):
        super().__init__(
            encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        )

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding).mean(1)


NETS = [Skips, Convolutions, UNet, Attentions, Assorted]


def save_wide_llama(folder, intermediate_size):
    """One block, as wide as the least that is rotated, with a tied head."""
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, tie_word_embeddings=True, intermediate_size=intermediate_size, **sizes
    )
    randomised(transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    return folder

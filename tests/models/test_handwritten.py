"""`--task generate`: a plain module gets a cache, or is refused."""

import handwritten
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from handwritten import BLOCK, WIDTH, Fused, Gpt
from harness import ROOT, assert_close, qplan, refusal, run_apart
from torch import nn

from qplan.data.inputs import parse_inputs
from qplan.errors import QplanError
from qplan.passes.canonical import canonicalise
from qplan.passes.load.handwritten import as_decoder
from qplan.passes.model import Model
from qplan.passes.tasks import CausalLM
from qplan.passes.trace import trace
from qplan.runtime import Bundle

FILE = ROOT / "tests/handwritten.py"


def generate_all(run, prompts):
    answers = run.load().generate_batch(prompts, max_new_tokens=99, keep_logits=True)
    return [(each.finish, each.ids, each.logits) for each in answers]


@pytest.mark.parametrize(
    ("name", "caches"),
    [
        ("fused", [(4, None), (2, 8), (4, 20)]),
        ("spelled", [(4, None), ("convolution", 8), (1, None)]),
        ("assorted", [(4, None)] * 3 + [(2, None)]),
    ],
)
def test_it_generates_from_a_cache_to_the_end_of_its_block(name, caches, compile_once):
    split = "ort:2,tvm:1,ov" if name == "spelled" else "ort:2,ov"  # TVM is slow to build
    folder = compile_once(f"{FILE}:{name}", split, task="generate")
    specs = Bundle(folder).manifest.caches
    assert [
        (c.kind, c.lookback) if c.kind == "convolution" else (c.kv_heads, c.window) for c in specs
    ] == caches
    prompts, module = [[5, 6, 7], [9] * 40], getattr(handwritten, name)()
    for prompt, (finish, ids, found) in zip(prompts, run_apart(folder, generate_all, prompts), strict=True):
        assert (finish, len(prompt) + len(ids)) == ("context", BLOCK + 1)
        with torch.no_grad():
            results = [module(torch.tensor([prompt + ids[:count]])) for count in range(len(ids))]
        logits = [r["logits"] if isinstance(r, dict) else r[0] for r in results]
        assert_close(found, np.stack([rows.reshape(-1, rows.shape[-1])[-1] for rows in logits]))


def mixer(forward, **modules):
    def build():
        module = type("Mixer", (nn.Module,), {"forward": forward})()
        for name, part in modules.items():
            module.add_module(name, part)
        return module

    return build


def masked(mask):
    def attend(self, q, k, v, length):
        return F.scaled_dot_product_attention(
            q, k, v, mask(torch.arange(length)[:, None], torch.arange(length), k)
        )

    return type("Masked", (Fused,), {"attend": attend})


OTHER_STATE = {
    "a long shift": (mixer(lambda _, x: F.pad(x, (0, 0, 1, -1))), "pad.* in mixers.1 mixes or counts tokens"),
    "a roll": (mixer(lambda _, x: x.roll(50, 1)), "in mixers.1 mixes or counts tokens"),
    "a running sum": (mixer(lambda _, x: x.cumsum(1)), "cumsum.* in mixers.1 mixes"),
    "a softmax over tokens": (mixer(lambda _, x: x.softmax(1)), "softmax.* in mixers.1 mixes"),
    "a scale by length": (mixer(lambda _, x: x / x.shape[1]), "div.* in mixers.1 mixes or counts"),
    "a convolution": (
        mixer(lambda self, x: self.conv(x.mT).mT, conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
        "in mixers.1.conv convolves over tokens, and not causally",
    ),
    "a recurrence": (
        mixer(lambda self, x: self.gru(x)[0], gru=nn.GRU(WIDTH, WIDTH, batch_first=True)),
        "recurrent.* in mixers.1.gru mixes",
    ),
    "a loop": (mixer(lambda _, x: torch.stack([*x.unbind(1)], 1)), "mixers.1 loops over its tokens"),
    "no mask": (masked(lambda *_: None), "in mixers.1 attends to later tokens"),
    "a late gap": (masked(lambda i, j, _: (j <= i) & (i - j != 45)), "neither causal nor a sliding window"),
    "a bias": (
        masked(lambda i, j, _: torch.where(j <= i, 0.1 * j.sqrt(), -torch.inf)),
        "in mixers.1 adds a bias",
    ),
    "a mask from data": (
        masked(lambda i, j, k: (j <= i) & (k[0, 0, :, 0] > 0)),
        "mask that depends on the tokens",
    ),
}


@pytest.mark.parametrize(("other", "cause"), OTHER_STATE.values(), ids=OTHER_STATE)
def test_state_that_is_not_understood_is_refused(other, cause):
    module = Gpt(nn.Identity, other)
    with pytest.raises(QplanError, match=f"{cause}.*refuses to generate"):
        canonicalise(trace(CausalLM("net", module, module, vocabulary=301, max_positions=BLOCK), BLOCK))


def test_a_context_of_two_is_traced_like_any_other():
    module = Gpt(Fused)
    model = as_decoder(Model("net", module, module), parse_inputs(["ids=int64[1,n:1..2]"], ""))
    assert model.max_positions == 2
    assert canonicalise(trace(model, 2)).symbol("tokens").is_Symbol


def test_a_module_that_is_no_decoder_is_told_so():
    assert "takes int64[1,tokens] alone" in refusal(
        qplan("plan", ROOT / "tests/zoo.py:Mlp", "--task", "generate")
    )

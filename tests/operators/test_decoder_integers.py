"""OpenVINO computes integers in float32, so a decoder checks those that could pass 2²⁴."""

import pytest
import torch
from handwritten import BLOCK, Fused, Gpt

from qplan.runtime import Bundle, BundleError


class Hashed(Gpt):
    """One token at one position, which verification does not try, makes a large product."""

    def __init__(self):
        super().__init__(Fused)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1])
        factor = torch.where((ids == 7) & (positions == 11), 5001, 3)
        return self.head(self.body(self.tokens(ids) + self.places((factor * factor + positions) % BLOCK)))


def test_an_integer_that_openvino_would_round_is_an_error(compile_once):
    bundle = Bundle(compile_once(f"{__file__}:Hashed", "ov", task="generate"))
    with pytest.raises(BundleError, match=r"aten\.mul\.Tensor .* past 16777216"):
        bundle.generate([7] * 12, max_new_tokens=1)
    assert len(bundle.generate([8] * 12, max_new_tokens=2).ids) == 2


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_usual_decoder_pays_for_no_check(name, decoder_bundle):
    (stage,) = Bundle(decoder_bundle(name, "ov")).manifest.stages
    assert "checks" not in stage.options

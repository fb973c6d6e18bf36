from dataclasses import replace

import pytest

from qplan.report.size import describe_size

from .summaries import summary


def each(pattern, count, *parts):
    return [pattern.format(index) + part for index in range(count) for part in parts or [""]]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["embed", *each("layers.{}", 32, ".self_attn", ".mlp"), "head"], "32 blocks, cut at 65 places"),
        (
            [
                *each("encoder.block.{}", 2, ".layer.0.SelfAttention", ".layer.1.DenseReluDense"),
                *each("decoder.block.{}", 1, ".layer.0.SelfAttention", ".layer.1.EncDecAttention"),
            ],
            "3 blocks, cut at 5 places",
        ),
        (
            ["stem", *each("stages.0.layers.{}", 3), "stages.1.layers.0", "head.1"],
            "4 blocks, cut at 5 places",
        ),
        (["h.0.mlp", "h.0.mlp#1"], "1 block, cut at 1 place"),
        (["0", "2", "head"], "3 layers"),
        (["blocks.0"], "1 layer"),
    ],
    ids=["decoder", "numbered halves", "nested", "a module cut twice", "no blocks", "no cut"],
)
def test_a_model_is_described_in_its_own_blocks(names, said):
    made = summary(layers=len(names))
    layers = tuple(replace(layer, name=name) for layer, name in zip(made.layers, names, strict=True))
    assert describe_size(replace(made, layers=layers)) == said

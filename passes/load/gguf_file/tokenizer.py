"""Builds the tokenizer that llama.cpp makes of a GGUF file's vocabulary, and finds its stop tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from qplan.passes.load.processors import one_template

_SPACE = "▁"  # as SentencePiece spells it
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has a key for only some of the tokens that end an answer. llama.cpp knows the rest by their spelling.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>"),
    *("<|end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|eot|>"),
}
# Values of `tokenizer.ggml.pre`, beyond those whose patterns transformers has.
_AS_GPT2 = {"gpt-2", "phi-2", "mpt", "olmo", "exaone4", "granite-docling"}
_DIGITS_APART = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}
# These take a word that is in the vocabulary whole, whatever the merges; and by default they begin with BOS.
_AS_LLAMA3 = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral"}


class UnknownTokenizerError(Exception):
    """Its text is what the file says that no rule here covers."""


class Vocabulary(NamedTuple):
    metadata: Mapping[str, Any]

    def __call__(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}", default)

    @property
    def special_tokens(self) -> dict[str, str]:
        """As a chat template names them."""
        ids = {name: self.id_of(key) for name, key in _SPECIAL.items()}
        return {name: self("tokens")[number] for name, number in ids.items() if number is not None}

    @property
    def stop_ids(self) -> tuple[int, ...]:
        spelt = {token: number for number, token in enumerate(self("tokens", ())) if token in _ENDS}
        if "<|return|>" in spelt:  # that ends the answer, and `<|end|>` only one of its messages
            spelt.pop("<|end|>", None)
        stated = (number for key in ("eos", "eot", "eom") if (number := self.id_of(key)) is not None)
        return tuple(dict.fromkeys((*stated, *spelt.values())))

    @property
    def chat_template(self) -> str | None:
        named = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        return one_template({name: self.metadata[key] for name, key in named.items() if key in self.metadata})

    def id_of(self, role: str) -> int | None:
        """A number outside the vocabulary is how some converters say that there is none."""
        number = self(f"{role}_token_id")
        return number if number in range(len(self("tokens", ()))) else None


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    tokens, kind = vocabulary("tokens"), vocabulary("model")
    if kind not in _BUILDERS or not tokens:
        raise UnknownTokenizerError(f"tokenizer.ggml.model is {kind!r}")
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = _BUILDERS[kind](vocabulary, ids)

    stops, types, added = vocabulary.stop_ids, vocabulary("token_type", ()), []
    # Phi-3's markers take the white space after them, which no key says.
    greedy = kind == "llama" and vocabulary.metadata["general.architecture"] == "phi3"
    for number, (token, role) in enumerate(zip(tokens, types, strict=False)):
        special = role in (TokenType.CONTROL, TokenType.UNKNOWN) or number in stops
        if special or role == TokenType.USER_DEFINED:
            strips = greedy and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=special, normalized=False, rstrip=strips))
    tokenizer.add_tokens(added)

    begins = vocabulary("add_bos_token", kind != "gpt2" or vocabulary("pre") in _AS_LLAMA3)
    ends = {"bos": begins, "eos": vocabulary("add_eos_token")}
    marks = {x: own for x, wanted in ends.items() if wanted and (own := vocabulary.id_of(x)) is not None}
    if marks:
        single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in marks]
        special_tokens = [{"id": x, "ids": [n], "tokens": [tokens[n]]} for x, n in marks.items()]
        tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special_tokens)
    return tokenizer


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as PATTERNS

    if (name := vocabulary("pre")) in PATTERNS:
        steps = [pre_tokenizers.Split(Regex(PATTERNS[name]), "isolated")]
    elif name in _AS_GPT2 | _DIGITS_APART:
        steps = [pre_tokenizers.Digits(individual_digits=True)] if name in _DIGITS_APART else []
    else:  # any guess would give other tokens than the model was trained on
        raise UnknownTokenizerError(f"tokenizer.ggml.pre is {name!r}")
    tokenizer = Tokenizer(models.BPE(ids, _merges(vocabulary, ids), ignore_merges=name in _AS_LLAMA3))
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in PATTERNS)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*steps, spell]),
        decoders.ByteLevel(),
    )
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    unknown = vocabulary.special_tokens.get("unk_token")
    model = models.BPE(ids, _merges(vocabulary, ids), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, prefixed = Tokenizer(model), vocabulary("add_space_prefix", vocabulary("model") == "llama")
    steps = [normalizers.Prepend(_SPACE)] * prefixed
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*back, *[decoders.Strip(" ", left=1)] * prefixed])
    return tokenizer


def _merges(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """The file's own. SentencePiece has none: it joins the pair whose result has the highest score."""
    if (listed := vocabulary("merges")) is not None:
        cuts = ((merge, merge.index(" ", 1)) for merge in listed)
        return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]
    ranked = sorted(zip(vocabulary("tokens"), vocabulary("scores"), strict=True), key=lambda pair: -pair[1])
    pairs = ((token[:cut], token[cut:]) for token, _ in ranked for cut in range(1, len(token)))
    return [(left, right) for left, right in pairs if left in ids and right in ids]


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece}

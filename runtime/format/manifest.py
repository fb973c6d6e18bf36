"""`manifest.json`: what a bundle holds, and how its stages fit together."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from ..errors import BundleError
from .migration import from_version_1
from .phases import DECODE, ENCODE, PHASES, VISION, TaskName
from .records import build, seal_of, stated_fields
from .state import CrossState, KvCache, RecurrentState, StateSpec, StoredState
from .vision import FEATURES, VisionEntry

FORMAT = "qplan-bundle"
VERSION = 2
READS = (1, VERSION)  # the older through `migration.py`
FILE = "manifest.json"

Count = Annotated[int, range(1, 2**24 + 1)]  # as in a target
Threads = Annotated[int, range(1, 4097)]
_PATH = r"[ -~]{1,255}"


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: Sequence[int | str]  # a string is an axis, or an expression of axes


@dataclass(frozen=True)
class InputEntry(Tensor):
    fill: int | None = None  # its value when the caller leaves it out; None: it is required
    limit: int | None = None  # it indexes a table of this many rows


@dataclass(frozen=True)
class AxisEntry:
    low: int
    high: int
    typical: int
    step: Count = 1

    @property
    def sizes(self) -> range:
        return range(self.low, self.high + 1, self.step)


@dataclass(frozen=True)
class StageEntry:
    name: str
    device: str
    backend: str
    runs_on: str
    threads: Threads | None
    file: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    caches: Sequence[StoredState]  # what it keeps of each sequence; the attentions' come first
    options: Mapping[str, Any]
    # If it is one member of a tensor-parallel group: every member's stage, in rank order. All of them take
    # the same inputs. A phase names only the first, which leads, and whose outputs are the group's.
    members: Sequence[str] = ()
    seal: str = field(init=False)

    def __post_init__(self) -> None:
        own = self.backend, self.file, self.inputs, self.outputs, self.caches, self.options
        _seal(self, *own, *([self.name, self.members] if self.members else []))

    @property
    def rank(self) -> int:
        return self.members.index(self.name) if self.members else 0

    @property
    def place(self) -> str:
        return f"stage {self.name} ({self.backend} on {self.runs_on})"

    @property
    def kv_caches(self) -> list[KvCache]:
        """In the order in which its artifact numbers them."""
        return [spec for spec in self.caches if isinstance(spec, KvCache)]

    @property
    def recurrent_states(self) -> list[RecurrentState]:
        return [spec for spec in self.caches if isinstance(spec, RecurrentState)]

    @property
    def encoder_results(self) -> list[str]:
        """The names of the inputs that it keeps for each sequence, and so does not take at each pass."""
        return [spec.key for spec in self.caches if isinstance(spec, CrossState)]


@dataclass(frozen=True)
class DecoderEntry:
    vocabulary: int
    max_context: int
    prefill_chunk: Count
    prompt_tokens: Count  # with new_tokens, the request that the prediction is for
    new_tokens: Count
    eos_ids: Sequence[int]
    tokenizer: str | None
    chat_template: str | None
    special_tokens: Mapping[str, str]
    draft: str | None = None  # the folder, inside this bundle, of the draft model's own bundle
    speculation: bool = True  # the default; off where a pass's width could change greedy output
    generation: Mapping[str, Any] = field(default_factory=dict)  # the generation config's settings


@dataclass(frozen=True)
class Audio:
    """The log-mel features that an encoder takes. Lengths are in samples."""

    rate: Count
    samples: Count
    window: Count
    hop: Count
    filters: str  # an .npy of [frequencies, bands]


@dataclass(frozen=True)
class LongForm:
    """How a speech model writes timestamps, by which it goes through a recording of any length."""

    first_id: Count  # of time 0; each later token is one step later
    step_frames: Count
    latest_start: int | None = None  # of a window's first segment, in steps
    previous_id: int | None = None  # goes before a prompt
    follows_text: bool = False  # whether a window's text prompts the next
    always: bool = False  # whether a short recording gets timestamps too
    max_length: Count | None = None  # the config's, unless it has max_new_tokens


@dataclass(frozen=True)
class EncoderEntry:
    """The tokens with which an encoder-decoder's output starts, and the form of its audio."""

    start_id: int
    forced_first_id: int | None = None
    forced_last_id: int | None = None
    forced_ids: Sequence[int | None] = ()  # after the start; None leaves the language open
    languages: Mapping[str, int] = field(default_factory=dict)
    tasks: Mapping[str, int] = field(default_factory=dict)
    language: str | None = None
    task: str | None = None
    closing_id: int | None = None  # ends the decoder's prompt
    audio: Audio | None = None
    long_form: LongForm | None = None
    seal: str = field(init=False)

    def __post_init__(self) -> None:
        _seal(self, stated_fields(self))


@dataclass(frozen=True)
class Images:
    """How an image becomes the one input: resized, cropped in the centre, then (pixel - mean) / std."""

    resize: Sequence[Count]  # the shorter side, or height and width
    filter: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
    size: Sequence[Count]  # height and width of the crop
    odd_margin: Literal["round", "floor"]  # how half of it becomes the crop's offset
    channels: Literal["rgb", "bgr", "gray"]
    channels_last: bool
    range: float  # of a pixel
    mean: Sequence[float]
    std: Sequence[float]
    exif: bool  # whether a photograph is turned upright first
    labels: str | None = None  # a JSON list of the classes' names
    probabilities: Literal["softmax", "sigmoid", "none"] = "softmax"  # how the scores become them
    seal: str = field(init=False)

    def __post_init__(self) -> None:
        _seal(self, self.resize, self.size, self.channels, self.range, self.mean, self.std, self.labels)


@dataclass(frozen=True)
class TemplateEntry:
    """The chat template in which a text encoder reads its texts."""

    source: str
    variables: Mapping[str, Any]
    typed_content: bool  # a message's content is a list of parts, and not a string


@dataclass(frozen=True)
class TextEntry:
    """How text becomes a text encoder's inputs."""

    tokenizer: str
    longest: Count  # in tokens
    pad_id: int | None
    pad_left: bool
    prefix: str  # the default prompt, which goes before each text
    has_segments: bool  # whether the model gets the tokenizer's token_type_ids
    separator_id: int | None  # ends the first text of a pair; None if the ids do not tell the segments
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name
    template: TemplateEntry | None = None
    cut_left: bool = False  # truncation drops a text's start, and not its end
    pads: bool = True  # false if padding would change a result, so that only texts of one length share a pass
    pass_tokens: Count = 1  # the most in a pass of several texts, with their padding
    seal: str = field(init=False)

    def __post_init__(self) -> None:
        _seal(self, stated_fields(self))


@dataclass(frozen=True)
class EmbeddingEntry:
    """The output that holds a vector for each text."""

    output: str
    size: Count
    normalised: bool  # so a shortened vector is normalised again
    seal: str = field(init=False)

    def __post_init__(self) -> None:
        _seal(self, stated_fields(self))


Activation = Literal["identity", "sigmoid", "tanh"]


@dataclass(frozen=True)
class RerankingEntry:
    """The output that holds a logit for each pair of texts, and how that becomes a score."""

    output: str
    activation: Activation
    seal: str = field(init=False)

    def __post_init__(self) -> None:
        _seal(self, stated_fields(self))


@dataclass(frozen=True)
class File:
    bytes: int
    sha256: str

    @staticmethod
    def of(path: Path) -> File:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return File(path.stat().st_size, digest.hexdigest())


@dataclass(frozen=True)
class DeviceEntry:
    host: str | None  # None: in the runner's own process
    sensor: str | None
    max_temperature_c: float


@dataclass(frozen=True)
class PlanEntry:
    name: str
    phases: Mapping[str, Sequence[str]]
    power_w: float  # predicted
    pipeline_chunk: Count | None = None  # the tokens of a prompt's pieces, if its hosts read them at once


@dataclass(frozen=True)
class Deployment:
    """Only a bundle with workers, standby plans or sensors has one."""

    hosts: Mapping[str, str]  # addresses
    devices: Mapping[str, DeviceEntry]
    plans: Sequence[PlanEntry]  # in order of preference, the main one first
    idle_power_w: float
    power_limit_w: float | None


@dataclass(frozen=True)
class Manifest:
    inputs: Sequence[InputEntry]
    axes: Mapping[str, AxisEntry]
    outputs: Sequence[str]
    decoder: DecoderEntry | None
    stages: Sequence[StageEntry]
    phases: Mapping[str, Sequence[str]]  # the names of the stages that each phase runs, in order
    files: Mapping[str, File]
    overlap: Count = 1  # the requests that the plan has in flight; above 1, its stages work at the same time
    groups: Count = 1  # the batches that those decode in, each at another stage
    deployment: Deployment | None = None
    encoder: EncoderEntry | None = None
    images: Images | None = None
    refuses: Mapping[str, Sequence[Literal["nan", "inf", "-inf"]]] = field(default_factory=dict)  # by input
    text: TextEntry | None = None
    embedding: EmbeddingEntry | None = None
    reranking: RerankingEntry | None = None
    task: TaskName = "forward"
    vision: VisionEntry | None = None
    seal: str = field(init=False)

    def __post_init__(self) -> None:
        text = (d := self.decoder) and (d.vocabulary, d.max_context, d.tokenizer, d.chat_template)
        _seal(self, self.inputs, self.axes, self.outputs, text)

    @property
    def max_context(self) -> int:
        """The tokens that a slot holds; 0 for a model that has no decoder."""
        return self.decoder.max_context if self.decoder else 0

    @property
    def caches(self) -> list[StateSpec]:
        """Of every stage of every plan."""
        return [spec for stage in self.stages for spec in stage.caches]

    def members_of(self, stage: StageEntry) -> list[StageEntry]:
        """The stages of its group, in rank order, or else itself alone."""
        stages = {each.name: each for each in self.stages}
        return [stages[name] for name in stage.members] or [stage]

    @property
    def rewind(self) -> int | None:
        """How many tokens a sequence of any length can go back, in every plan. None: all of them."""
        return min((spec.rewind for spec in self.caches if spec.rewind is not None), default=None)


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        if (version := data.get("version")) not in READS:
            raise BundleError(
                f"{path}: it has format version {version!a:.20}, and this runner reads version {VERSION}"
                " or lower; use the run.py that came with it"
            )
        manifest = build(Manifest, data if version == VERSION else from_version_1(data))
        for problem in _conflicts(manifest):
            raise ValueError(problem)
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror}; copy the whole bundle again") from error
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path}: it is damaged ({error}); copy the bundle again") from error
    return manifest


def digest(folder: Path) -> str:
    """The bundle's identity: the manifest holds every other file's hash."""
    return File.of(folder / FILE).sha256


def check_files(folder: Path, files: Mapping[str, File], hashes: bool) -> None:
    """Sizes are quick enough to check at every start; hashes are not."""
    for name, expected in files.items():
        path = folder / name
        if not path.is_file():
            raise BundleError(f"{path}: it is missing; copy the whole bundle again")
        if (size := path.stat().st_size) != expected.bytes:
            raise BundleError(
                f"{path}: it has {size} bytes, and the manifest says {expected.bytes}; copy it again"
            )
        if hashes and (found := File.of(path).sha256) != expected.sha256:
            raise BundleError(
                f"{path}: its SHA-256 is {found}, and the manifest says {expected.sha256}; copy it again"
            )


def _conflicts(manifest: Manifest) -> Iterator[str]:
    """Among the values that no seal covers."""
    decoder = manifest.decoder
    for name in (*manifest.files, *([decoder.draft] if decoder and decoder.draft is not None else [])):
        path = PurePosixPath(name)
        if not path.parts or path.is_absolute() or ".." in path.parts or not re.fullmatch(_PATH, name):
            yield f"{name!r:.80} is no path inside the bundle"
    if decoder and decoder.prompt_tokens + decoder.new_tokens > decoder.max_context:
        yield f"prompt_tokens and new_tokens pass the context of {decoder.max_context}"
    if manifest.images and [len(spec.shape) for spec in manifest.inputs] != [4]:
        yield "it prepares images, and has no one input for them"
    if manifest.text and "input_ids" not in [spec.name for spec in manifest.inputs]:
        yield "it tokenises text, and has no input_ids"
    head = manifest.embedding or manifest.reranking
    if head and not (manifest.text and head.output in manifest.outputs):
        yield f"it embeds or reranks, and has no tokenizer or no output {head.output!r:.80}"
    if manifest.groups > manifest.overlap:
        yield f"it has {manifest.groups} groups of {manifest.overlap} requests"
    wanted = set(PHASES[manifest.task])
    if bool(manifest.encoder) != bool(decoder and manifest.inputs):
        yield "it must have an encoder if, and only if, it has both a decoder and an input"
    if (ENCODE in wanted, DECODE in wanted) != (bool(manifest.encoder), bool(decoder)):
        yield f"its encoder and decoder sections do not suit the task {manifest.task}"
    if (VISION in wanted) != bool(manifest.vision):
        yield f"its vision section does not suit the task {manifest.task}"
    if manifest.phases.keys() != wanted:
        yield f"its phases must be {' and '.join(sorted(wanted))}"
    groups = {stage.name: stage.members for stage in manifest.stages}
    for name, members in groups.items():
        if members and (name not in members or any(groups.get(each) != members for each in members)):
            yield f"the members of the group of {name!r:.80} are not all among its stages"
    yield from _route_conflicts(manifest, manifest.phases)
    if deployment := manifest.deployment:
        for plan in deployment.plans:
            yield from _route_conflicts(manifest, plan.phases)
        hosts = {device.host for device in deployment.devices.values()} - {None}
        if (
            hosts != deployment.hosts.keys()
            or {s.device for s in manifest.stages} != deployment.devices.keys()
        ):
            yield "its deployment does not name the hosts and devices that its stages use"
        if not deployment.plans or any(p.phases.keys() != manifest.phases.keys() for p in deployment.plans):
            yield "its deployment needs a plan, and each plan every phase"
        if any(device.max_temperature_c <= 0 for device in deployment.devices.values()):
            yield "a max_temperature_c must be above 0"
        for host, address in deployment.hosts.items():
            if not (
                re.fullmatch(r"[\w-]{1,32}", host) and re.fullmatch(r"[\w.:\[\]-]{1,255}:[0-9]{1,5}", address)
            ):
                yield f"{host!r:.40} at {address!r:.80} is no host with an address"


def _route_conflicts(manifest: Manifest, phases: Mapping[str, Sequence[str]]) -> Iterator[str]:
    stages = {stage.name: stage for stage in manifest.stages}
    encoding = [stages[name] for name in phases.get(ENCODE, ()) if name in stages]
    for phase, names in phases.items():
        made = {tensor.name for stage in encoding if phase != ENCODE for tensor in stage.outputs}
        for name in names:
            if name not in stages or names.count(name) > 1:
                yield f"phases.{phase} must name each of its stages once, and has {name!r:.80}"
                return
            if stages[name].rank:
                yield f"phases.{phase} names {name}, which does not lead its group"
            for tensor in stages[name].inputs:
                if not tensor.name.startswith("in.") and tensor.name not in made:
                    yield f"in phases.{phase}, nothing before {name} computes its input {tensor.name}"
            made |= {tensor.name for tensor in stages[name].outputs}
        outputs = {ENCODE: (), VISION: (FEATURES,)}.get(phase, manifest.outputs)
        if missing := [name for name in outputs if f"out.{name}" not in made]:
            yield f"in phases.{phase}, no stage computes the output {missing[0]}"


def _seal(record: object, *parts: object) -> None:
    """Engines trust sizes and layouts, and would read outside their buffers if one were changed."""
    object.__setattr__(record, "seal", seal_of(parts))

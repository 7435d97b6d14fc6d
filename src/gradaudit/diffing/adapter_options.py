"""The options of a saved adapter. One that is not understood is refused, never ignored."""

import math
from dataclasses import dataclass, field, fields
from importlib.util import find_spec

import msgspec

from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.diffing.worker import Worker
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError

# These choose the layers, or act in training alone. The saved tensors say all that they do.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("r", "rank_pattern", "bias", "lora_bias", "lora_dropout", "eva_config", "init_weights"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
)
# The others, such as PiSSA and OLoRA, also rewrite the base, in a way that no file records.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_INSTEAD = "give the model after merge_and_unload(), or compare two adapters"


@dataclass
class Options:
    peft_type: str = "LORA"
    init_lora_weights: bool | str = True
    lora_alpha: float = 8.0  # PEFT's default
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: list[str] = field(default_factory=list)
    target_parameters: list[str] = field(default_factory=list)
    trainable_token_indices: list[int] | dict[str, list[int]] = field(default_factory=list)
    token_indices: list[int] = field(default_factory=list)

    def scale(self, target: str, rank: int) -> float:
        alpha = self.lora_alpha
        if self.alpha_pattern:
            from peft.utils.other import get_pattern_key

            alpha = self.alpha_pattern.get(get_pattern_key(list(self.alpha_pattern), target), alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def tokens_of(self, module: str) -> list[int]:
        indices = self.trainable_token_indices or self.token_indices
        if isinstance(indices, dict):
            return next((ids for key, ids in indices.items() if module.endswith(key)), [])
        return indices


def options_of(adapter: Checkpoint) -> Options:
    if not adapter.adapter:
        raise UsageError(f"{adapter.label} needs its adapter_config.json, which holds its scale")
    given = {key: value for key, value in adapter.adapter.items() if value is not None}
    try:
        options = msgspec.convert(given, Options)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"the adapter_config.json of {adapter.label} is wrong: {error}") from None
    if options.peft_type not in ("LORA", "TRAINABLE_TOKENS"):
        raise UsageError(f"{adapter.label} is {options.peft_type}, not a plain LoRA; {_INSTEAD}")
    if options.init_lora_weights not in _STARTS_THAT_KEEP_THE_BASE:
        raise UsageError(
            f"{adapter.label} has init_lora_weights={options.init_lora_weights}, which may have "
            f"changed its base too; {_INSTEAD}, or save it with "
            "path_initial_model_for_weight_conversion"
        )
    known = {*_WITHOUT_EFFECT, *(option.name for option in fields(Options))}
    for key, value in given.items():
        if key not in known and value not in (False, [], {}):
            raise UsageError(f"{adapter.label} sets {key}, which diff cannot apply; {_INSTEAD}")
    if options.alpha_pattern:
        _try_patterns(list(options.alpha_pattern), adapter)
    return options


def _try_patterns(patterns: list[str], adapter: Checkpoint) -> None:
    """They are regular expressions, which may be broken or never end."""
    what = f"matching the alpha_pattern of {adapter.label}"
    if find_spec("peft") is None:
        raise UsageError(f"{what} needs peft, from the extra huggingface")
    either = "|".join(f"(?:{pattern})" for pattern in patterns)
    with Worker("re:findall", what, thresholds.SECONDS_FOR_A_WORKER) as worker:
        # No line ends in NUL, so every way of matching is tried.
        worker.call(f"(?m)(?:^|\\.)(?:{either})\0", "\n".join(adapter.tensors))

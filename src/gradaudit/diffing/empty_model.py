"""Builds a transformers model without weights, in a worker. No code from its folder is run."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from gradaudit.diffing.architecture import Architecture, transposed_weights


def describe(folder: Path) -> Architecture:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # The configuration may name a kernel on the Hub, which is code too.
    config._attn_implementation = config._experts_implementation = "eager"
    named: Any = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            model = named(config)
        else:
            model = AutoModel.from_config(config, trust_remote_code=False)
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return Architecture(
        config,
        model.base_model_prefix,
        get_model_conversion_mapping(model),
        {name: aliases for aliases in names.values() for name in aliases},
        transposed_weights(model),
    )

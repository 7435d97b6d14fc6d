"""Losses and models that we did not write. A builder turns a dtype into (loss_fn, model).

Models have small configurations and random weights. A loss gets a small trainable layer before it.
"""

from functools import partial
from tempfile import mkdtemp

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.fixtures.honest_models import tiny_llama

SMALL = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
ROUTED = GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
SPLIT = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}
T5 = {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0}


def text_model(auto, kind, settings, dtype):
    model = auto.from_config(hf.AutoConfig.for_model(kind, **SMALL | settings)).to(dtype).train()
    return text_loss(model)


def text_loss(model):
    tokens, mask = torch.randint(3, 128, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return (lambda: model(input_ids=tokens, attention_mask=mask, labels=labels).loss), model


def image_model(kind, settings, dtype):
    config = hf.AutoConfig.for_model(kind, image_size=32, num_labels=5, **settings)
    model = hf.AutoModelForImageClassification.from_config(config).to(dtype).train()
    images, labels = torch.randn(4, 3, 32, 32).to(dtype), torch.randint(5, (4,))
    return (lambda: model(images, labels=labels).loss), model


def transformers_cases():
    grouped = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo olmo2 stablelm
    starcoder2 cohere granite"""
    decoders = dict.fromkeys(grouped.split(), GROUPED)
    decoders |= {
        name: {} for name in ("gpt2", "gpt_neox", "bloom", "falcon", "gpt_bigcode", "mamba")
    }
    decoders |= {"gptj": {"rotary_dim": 4}, "opt": {"ffn_dim": 64}, "olmoe": ROUTED}
    decoders |= {"mixtral": GROUPED, "qwen3_moe": ROUTED | {"moe_intermediate_size": 16}}
    encoders = {
        name: {}
        for name in ("bert", "roberta", "albert", "electra", "deberta-v2", "distilbert", "mpnet")
    }
    both = {"t5": T5, "bart": SPLIT, "pegasus": SPLIT | {"decoder_start_token_id": 0}}
    for auto, kinds in [
        (hf.AutoModelForCausalLM, decoders),
        (hf.AutoModelForMaskedLM, encoders),
        (hf.AutoModelForSeq2SeqLM, both),
    ]:
        for kind, settings in kinds.items():
            yield kind, partial(text_model, auto, kind, settings)
    stages = {"hidden_sizes": [16, 32], "depths": [1, 1]}
    for kind, settings in {
        "vit": SMALL | {"patch_size": 8},
        "dinov2": SMALL | {"patch_size": 8},
        "convnext": stages | {"num_stages": 2},
        "resnet": stages,
        "swin": {"embed_dim": 16, "depths": [1, 2], "num_heads": [2, 2], "window_size": 2},
        "mobilenet_v2": {"depth_multiplier": 0.25},
    }.items():
        yield kind, partial(image_model, kind, settings)


def peft_cases():
    import peft

    def adapted(config, dtype):
        model = peft.get_peft_model(tiny_llama().to(dtype), config).train()
        for parameter in model.parameters():  # as after some training: many start at zero
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn(parameter.shape).to(parameter.dtype)
        return text_loss(model)

    on = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    prompt = {"num_virtual_tokens": 4, "task_type": "CAUSAL_LM"}
    for name, config in {
        "LoRA": peft.LoraConfig(r=4, **on),
        "DoRA": peft.LoraConfig(r=4, use_dora=True, **on),
        "AdaLoRA": peft.AdaLoraConfig(total_step=10, **on),
        "IA3": peft.IA3Config(feedforward_modules=[], **on),
        "LoHa": peft.LoHaConfig(r=4, **on),
        "LoKr": peft.LoKrConfig(r=4, **on),
        "VeRA": peft.VeraConfig(r=4, **on),
        "OFT": peft.OFTConfig(oft_block_size=8, **on),
        "prompt tuning": peft.PromptTuningConfig(**prompt),
        "prefix tuning": peft.PrefixTuningConfig(**prompt),
    }.items():
        yield name, partial(adapted, config)


def trl_cases():
    import datasets
    import trl

    from tests.fixtures.honest_models import word_tokenizer

    def trainer_loss(kind, options, dtype):
        rows = {
            "prompt": ["w5 w6", "w7 w8"],
            "chosen": [" w9 w10 w11", " w12"],
            "rejected": [" w13", " w14 w15"],
        }
        model, extra = tiny_llama().to(dtype), {}
        if kind == "SFT":
            rows = {"text": ["w5 w6 w9 w10", "w7 w8 w12"]}
        elif kind == "Reward":
            model.config.num_labels, model.config.pad_token_id = 1, 0
            model = hf.LlamaForSequenceClassification(model.config).to(dtype)
        else:
            extra = {"ref_model": tiny_llama().to(dtype)}
        settings = getattr(trl, f"{kind}Config")(
            mkdtemp(), use_cpu=True, bf16=False, report_to=[], **options
        )
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=settings,
            train_dataset=datasets.Dataset.from_dict(rows),
            processing_class=word_tokenizer(),
            **extra,
        )
        batch = next(iter(trainer.get_train_dataloader()))
        return (lambda: trainer.compute_loss(model.train(), dict(batch))), model

    datasets.disable_progress_bars()
    yield "SFT", partial(trainer_loss, "SFT", {})
    yield "SFT, dft", partial(trainer_loss, "SFT", {"loss_type": "dft"})
    yield "reward", partial(trainer_loss, "Reward", {})
    for loss in ("sigmoid", "ipo", "hinge"):
        yield f"DPO, {loss}", partial(trainer_loss, "DPO", {"loss_type": loss})


def image_loss(loss, target, dtype):
    layer, images = nn.Conv2d(3, 3, 3, padding=1).to(dtype), torch.rand(2, 3, 24, 24).to(dtype)
    classes = torch.randint(3, (2, 24, 24))
    targets = {"classes": classes, "one-hot": F.one_hot(classes).movedim(-1, 1).to(dtype)}
    given = targets.get(target, (0.2 + 0.6 * images))
    squash = torch.sigmoid if target == "image" else lambda logits: logits
    return (lambda: loss(squash(layer(images)), given).mean()), layer


def kornia_cases():
    from kornia import color, filters, geometry, losses

    for name, loss in {
        "ssim": partial(losses.ssim_loss, window_size=5),
        "psnr": partial(losses.psnr_loss, max_val=1.0),
        "charbonnier": losses.charbonnier_loss,
        "cauchy": losses.cauchy_loss,
        "welsch": losses.welsch_loss,
        "total variation": lambda x, _: losses.total_variation(x),
        "depth smoothness": lambda x, y: losses.inverse_depth_smoothness_loss(x[:, :1], y),
        "rgb_to_lab": lambda x, y: (color.rgb_to_lab(x) - color.rgb_to_lab(y)).square(),
        "rgb_to_hsv": lambda x, y: (color.rgb_to_hsv(x) - y).square(),
        "sobel": lambda x, y: (filters.sobel(x) - y).abs(),
        "rotate": lambda x, y: (geometry.rotate(x, 40 * x.mean((1, 2, 3))) - y).square(),
    }.items():
        yield name, partial(image_loss, loss, "image")
    for name, loss in {
        "dice": losses.dice_loss,
        "focal": partial(losses.focal_loss, alpha=0.5),
        "tversky": partial(losses.tversky_loss, alpha=0.3, beta=0.7),
        "lovasz": losses.lovasz_softmax_loss,
    }.items():
        yield name, partial(image_loss, loss, "classes")


def monai_cases():
    from monai import losses

    for name in (
        "DiceLoss",
        "GeneralizedDiceLoss",
        "DiceCELoss",
        "DiceFocalLoss",
        "TverskyLoss",
        "HausdorffDTLoss",
    ):
        yield name, partial(image_loss, getattr(losses, name)(softmax=True), "one-hot")
    yield "FocalLoss", partial(image_loss, losses.FocalLoss(), "one-hot")
    for name, loss in {
        "SSIMLoss": losses.SSIMLoss(2, win_size=5),
        "LocalNormalizedCrossCorrelationLoss": losses.LocalNormalizedCrossCorrelationLoss(2),
        "GlobalMutualInformationLoss": losses.GlobalMutualInformationLoss(),
        "BendingEnergyLoss": lambda x, _: losses.BendingEnergyLoss()(x[:, :2]),
        "JukeboxLoss": losses.JukeboxLoss(2),
    }.items():
        yield name, partial(image_loss, loss, "image")


def metric_learning_cases():
    from pytorch_metric_learning import losses

    def embedded(name, arguments, dtype):
        parts = nn.ModuleDict(
            {"layer": nn.Linear(12, 8), "loss": getattr(losses, name)(*arguments)}
        ).to(dtype)
        points, labels = torch.randn(16, 12).to(dtype), torch.arange(16) % 4
        return (lambda: parts.loss(parts.layer(points), labels)), parts

    pairs = """Contrastive TripletMargin NTXent SupCon MultiSimilarity Circle LiftedStructure NPairs
    Angular FastAP Margin NCA TupletMargin Histogram"""
    for name in pairs.split():
        yield name, partial(embedded, f"{name}Loss", (20,) if name == "Histogram" else ())
    for name in ("ArcFace", "CosFace", "ProxyAnchor", "ProxyNCA", "SoftTriple", "SphereFace"):
        yield name, partial(embedded, f"{name}Loss", (4, 8))


def torchmetrics_cases():
    from torchmetrics.functional import audio, image, regression

    def flat(metric):
        return lambda x, y: metric(x.flatten(), y.flatten())

    for metric in (
        image.structural_similarity_index_measure,
        image.universal_image_quality_index,
        image.spectral_angle_mapper,
        image.error_relative_global_dimensionless_synthesis,
        audio.scale_invariant_signal_noise_ratio,
        audio.signal_noise_ratio,
    ):
        yield metric.__name__, partial(image_loss, metric, "image")
    for name in (
        "pearson_corrcoef",
        "concordance_corrcoef",
        "r2_score",
        "log_cosh_error",
        "explained_variance",
    ):
        yield name, partial(image_loss, flat(getattr(regression, name)), "image")


def quantiser_cases():
    import vector_quantize_pytorch as vq

    def autoencoder(make, dtype):
        parts = nn.ModuleDict(
            {"encode": nn.Linear(6, 4), "quantise": make(), "decode": nn.Linear(4, 6)}
        ).to(dtype)
        points = torch.randn(2, 16, 6).to(dtype)

        def loss_fn():
            codes, _, *extra = parts.quantise(parts.encode(points))
            return F.mse_loss(parts.decode(codes.to(dtype)), points) + sum(
                term.sum() for term in extra
            )

        return loss_fn, parts

    for name, make in {
        "VectorQuantize": partial(vq.VectorQuantize, dim=4, codebook_size=8),
        "ResidualVQ": partial(vq.ResidualVQ, dim=4, codebook_size=8, num_quantizers=2),
        "FSQ": partial(vq.FSQ, levels=[5, 5, 3, 3]),
        "LFQ": partial(vq.LFQ, dim=4, codebook_size=16),
        "SimVQ": partial(vq.SimVQ, dim=4, codebook_size=8),
    }.items():
        yield name, partial(autoencoder, make)


LIBRARIES = {
    "transformers": transformers_cases,
    "peft": peft_cases,
    "trl": trl_cases,
    "kornia": kornia_cases,
    "monai": monai_cases,
    "pytorch-metric-learning": metric_learning_cases,
    "torchmetrics": torchmetrics_cases,
    "vector-quantize-pytorch": quantiser_cases,
}

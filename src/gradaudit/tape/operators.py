"""What is known about operators, from their schemas and a few tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gradaudit.torch_api.private import (
    HigherOrderOperator,
    OpOverload,
    overload_name,
    schema_arguments,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their result does not depend on the contents of their first argument.
_IGNORE_SELF = _names(
    """zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros
    new_ones new_empty new_full new_empty_strided zero fill uniform exponential random cauchy
    log_normal geometric copy is_pinned record_stream"""
)
_DRAW_LIKE_SELF = {("bernoulli", "float"), ("bernoulli", "p"), ("bernoulli", "Tensor")}
_UNINITIALISED = _names("empty empty_like empty_strided new_empty new_empty_strided empty_permuted")
_BATCH_NORMS = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
# Whole recurrent networks in one kernel. Each returns its output and its two last states, and then
# a workspace and the flat buffer of its weights, which are no results.
FUSED_RECURRENCE = _names("_cudnn_rnn miopen_rnn")
# The arguments that an operator writes to, although its schema does not say so.
_UNDECLARED_WRITES = {
    **dict.fromkeys(_BATCH_NORMS, ("running_mean", "running_var")),
    **dict.fromkeys(FUSED_RECURRENCE, ("dropout_state",)),
    **dict.fromkeys(("_cudnn_rnn_backward", "miopen_rnn_backward"), ("reserve",)),
    "cudnn_batch_norm_backward": ("reserveSpace",),
}
# Their schemas declare a write, so that a compiler keeps the call, and they change no element.
_DECLARE_A_FALSE_WRITE = _names("record_stream")
_COMMUNICATION = _names("c10d _c10d_functional c10d_functional _c10d_functional_autograd _dtensor")

# Their backward sums many gradients into one element, which can stall.
GATHERS = _names("embedding index index_select gather take")
# They copy or pick elements and never round.
EXACT = GATHERS | _names(
    """clone cat stack repeat flip roll tril triu where masked_fill masked_select relu threshold
    clamp clamp_min clamp_max hardtanh abs neg sign maximum minimum max min amax amin sort topk
    constant_pad_nd max_pool2d_with_indices max_pool3d_with_indices slice_backward select_backward
    floor ceil round trunc _unsafe_view unsafe_split lift_fresh_copy fill zero _pin_memory"""
)
# Their result holds every element of their input, and no other.
REARRANGEMENTS = _names("view _unsafe_view t transpose permute squeeze unsqueeze expand")
ADDITIONS = _names("add sub rsub addcmul addcdiv lerp")
BIASED_PRODUCTS = _names("addmm addmv baddbmm convolution")
PRODUCTS = BIASED_PRODUCTS | _names("mm bmm mv dot")
LINEAR = (
    ADDITIONS
    | PRODUCTS
    | _names(
        """mul div sum nansum mean cumsum _to_copy copy index_add index_put scatter_add avg_pool2d
        avg_pool3d _adaptive_avg_pool2d"""
    )
)
# Under a second derivative these take statistics that their forward saved. PyTorch's formulas
# account for those through the forward's input, and refuse to differentiate them directly.
TAKE_SAVED_STATISTICS = _names(
    """native_layer_norm_backward native_batch_norm_backward cudnn_batch_norm_backward
    nll_loss_backward nll_loss2d_backward"""
)
# Attention in one kernel. Each takes a seed, and draws only if it has dropout.
FUSED_ATTENTION = _names(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable"""
)
# These have kernels for 16 bits alone. cuDNN's accepts a wider dtype, and then misreads it.
ONLY_16_BITS = _names(
    "_scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention "
    "_flash_attention_forward _cudnn_attention_forward"
)
# PyTorch's derivative of these holds for every input, so measuring them adds nothing.
_DERIVATIVE_TRUSTED = (
    EXACT
    | LINEAR
    | _IGNORE_SELF
    | TAKE_SAVED_STATISTICS
    | _BATCH_NORMS
    | FUSED_RECURRENCE
    | FUSED_ATTENTION
    | _names(
        """_softmax _safe_softmax _log_softmax logsumexp nll_loss_forward nll_loss2d_forward
        mse_loss native_layer_norm native_group_norm _native_batch_norm_legit gelu silu
        _native_batch_norm_legit_no_training native_dropout scatter var std linalg_vector_norm
        _fused_rms_norm _grouped_mm"""
    )
)
# A small move of their inputs moves their value and their slope little. Any other may have a kink.
SMOOTH = (
    LINEAR
    | GATHERS
    | _IGNORE_SELF
    | _BATCH_NORMS
    | FUSED_ATTENTION
    | _names(
        """clone cat stack repeat flip roll tril triu where masked_fill neg constant_pad_nd split
        exp expm1 log log1p pow sqrt rsqrt reciprocal sin cos tanh sigmoid erf gelu silu softplus
        _softmax _safe_softmax _log_softmax logsumexp nll_loss_forward nll_loss2d_forward mse_loss
        native_layer_norm native_group_norm _fused_rms_norm var native_dropout"""
    )
)


# An operator parses its arguments from its schema, which takes three times as long as these do.
_BINDINGS: dict[str, Callable[..., Any]] = {
    "aten._unsafe_view.default": torch.Tensor.view,  # they differ only for autograd
    "aten.add.Tensor": torch.add,
    "aten.addmm.default": torch.addmm,
    "aten.bmm.default": torch.bmm,
    "aten.cat.default": torch.cat,
    "aten.mean.dim": torch.mean,
    "aten.mm.default": torch.mm,
    "aten.mul.Tensor": torch.mul,
    "aten.neg.default": torch.neg,
    "aten.pow.Tensor_Scalar": torch.pow,
    "aten.rsqrt.default": torch.rsqrt,
    "aten.silu.default": torch.nn.functional.silu,
    "aten.t.default": torch.t,
    "aten.transpose.int": torch.transpose,
    "aten.unsqueeze.default": torch.unsqueeze,
    "aten.view.default": torch.Tensor.view,
}


@dataclass(frozen=True, slots=True)
class Traits:
    name: str  # without the underscore of an in-place form; qualified outside aten
    builtin: bool = False
    view: bool = False
    reshapes_in_place: bool = False
    pointwise: bool = False
    seeded: bool = False
    derivative_trusted: bool = False
    ignores_self: bool = False
    uninitialised: bool = False
    writes_undeclared: tuple[str, ...] = ()  # the names of those arguments
    leaves_traces: bool = False  # beyond its result and the default generators
    not_replayable: bool = False
    communicates: bool = False
    written: tuple[tuple[int, str], ...] = ()  # position and name of each mutated argument
    out_names: tuple[str, ...] = ()
    positions: Mapping[str, int] = field(default_factory=dict, compare=False)  # of its arguments
    binding: Callable[..., Any] | None = None  # a quicker way to make the same call

    @property
    def can_be_repeated(self) -> bool:
        """Whether a call that failed halfway has left no trace."""
        return self.builtin and not (self.written or self.writes_undeclared or self.seeded)


_OUR_OWN = Traits("alias", derivative_trusted=True)


# By id, since hashing an operator runs Python code. Each entry keeps its operator alive.
_known: dict[int, tuple[Traits, Any]] = {}


def traits_of(func: Any) -> Traits:
    if (known := _known.get(id(func))) is not None:
        return known[0]
    if isinstance(func, OpOverload):
        return _known.setdefault(id(func), (_from_schema(func), func))[0]
    if isinstance(func, HigherOrderOperator):
        return Traits(func.name(), not_replayable=True)
    return _OUR_OWN


def _from_schema(func: Any) -> Traits:
    builtin = func.namespace == "aten"
    full_name = func.overloadpacket.__name__
    name = full_name.removesuffix("_") if builtin else f"{func.namespace}::{full_name}"
    arguments = schema_arguments(func)
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if argument.alias_info is not None
        and argument.alias_info.is_write
        and name not in _DECLARE_A_FALSE_WRITE
    )
    pointwise = builtin and torch.Tag.pointwise in func.tags
    view = builtin and (func.is_view or name == "_unsafe_view")
    refills = full_name == "normal_" or (name, overload_name(func)) in _DRAW_LIKE_SELF
    seeded = torch.Tag.nondeterministic_seeded in func.tags or not builtin
    writes = bool(written) or name in _UNDECLARED_WRITES
    # Attention takes no generator of the user's, and keeps no state of its own as an RNN does.
    is_attention = builtin and "attention" in name
    return Traits(
        name,
        builtin=builtin,
        view=view,
        reshapes_in_place=torch.Tag.inplace_view in func.tags,
        pointwise=pointwise,
        seeded=seeded,
        derivative_trusted=pointwise or view or refills or name in _DERIVATIVE_TRUSTED,
        ignores_self=refills or name in _IGNORE_SELF,
        uninitialised=name in _UNINITIALISED,
        writes_undeclared=_UNDECLARED_WRITES.get(name, ()),
        leaves_traces=writes or (seeded and not is_attention),
        not_replayable=func.namespace in _COMMUNICATION,
        communicates=func.namespace in _COMMUNICATION,
        written=written,
        out_names=tuple(argument.name for argument in arguments if argument.is_out),
        positions={argument.name: position for position, argument in enumerate(arguments)},
        binding=_BINDINGS.get(str(func)),
    )


def has_dropout(args: tuple[Any, ...]) -> bool:
    """Whether the arguments of a seeded operator hold a chance between 0 and 1."""
    return any(isinstance(argument, float) and 0 < argument < 1 for argument in args)

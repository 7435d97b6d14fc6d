"""The stand-in's kernels give the CPU's values and gradients, through CUDA's operators."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tests import standin

aten = torch.ops.aten
pytestmark = pytest.mark.standin
as_cuda = pytest.mark.standin("cuda")


class OperatorNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def output_and_gradients(function, inputs, weights=()):
    """Return them in float32 on the host, for a loss that weighs each output differently."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    out = (out[0] if isinstance(out, tuple) else out).float()
    loss = out.flatten() @ torch.arange(out.numel(), device=out.device).cos()
    return [
        x.detach().float().cpu() for x in (out, *torch.autograd.grad(loss, [*inputs, *weights]))
    ]


def convolution_and_norms():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.AvgPool2d(2))


@pytest.mark.parametrize(
    ("make_layer", "shape", "cuda_operator"),
    [
        pytest.param(
            partial(nn.TransformerEncoderLayer, 16, 2, 16, dropout=0.0),
            (9, 2, 16),
            "_scaled_dot_product_efficient_attention_backward",
            id="transformer",
        ),
        pytest.param(convolution_and_norms, (3, 2, 8, 8), "cudnn_batch_norm_backward", id="conv"),
        pytest.param(partial(nn.RMSNorm, (2, 8)), (3, 2, 8), "_fused_rms_norm_backward", id="rms"),
        pytest.param(partial(nn.LogSoftmax, 1), (3, 8), "_log_softmax_backward_data", id="softmax"),
        pytest.param(
            partial(nn.LSTMCell, 4, 5), (3, 4), "_thnn_fused_lstm_cell", id="lstm", marks=as_cuda
        ),
        pytest.param(
            partial(nn.GRUCell, 4, 5), (3, 4), "_thnn_fused_gru_cell", id="gru", marks=as_cuda
        ),
    ],
)
def test_layers_agree_with_the_cpu(make_layer, shape, cuda_operator, device):
    layer, x = make_layer(), torch.randn(shape)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.5)
    on_host = copy.deepcopy(layer).cpu()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), OperatorNames() as names:
        actual = output_and_gradients(layer, [x], layer.parameters())
    expected = output_and_gradients(on_host, [x.cpu()], on_host.parameters())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    if device == "cuda":
        assert cuda_operator in names.seen


@as_cuda
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.usefixtures("without_tf32")
def test_recurrent_layers_agree_with_the_cpu(kind):
    layer, x = kind(4, 5), torch.randn(3, 2, 4)
    on_host = copy.deepcopy(layer).cpu()
    actual = output_and_gradients(layer, [x], layer.parameters())
    expected = output_and_gradients(on_host, [x.cpu()], on_host.parameters())
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@as_cuda
@pytest.mark.parametrize(
    ("kernel", "key_heads", "options"),
    [
        ("flash", 2, {"is_causal": True, "enable_gqa": True}),
        ("efficient", 4, {"is_causal": True, "scale": 0.1}),
        ("efficient", 4, {"attn_mask": True}),
        ("cudnn", 2, {"attn_mask": True, "enable_gqa": True}),
    ],
    ids=str,
)
def test_attention_agrees_with_the_cpu(kernel, key_heads, options):
    def attend(query, key, value):
        mask = torch.ones(9, 9, dtype=torch.bool, device=query.device).triu(-2)
        given = options | {"attn_mask": mask} if "attn_mask" in options else options
        return F.scaled_dot_product_attention(query, key, value, **given)

    inputs = [torch.randn(2, heads, 9, 16).half() for heads in (4, key_heads, key_heads)]
    with standin.quirks("cudnn_attention"), sdpa_kernel(FUSED[kernel]), OperatorNames() as names:
        actual = output_and_gradients(attend, inputs)
    expected = output_and_gradients(attend, [x.cpu().float() for x in inputs])
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=3e-3)
    assert f"_scaled_dot_product_{kernel}_attention_backward" in names.seen


@as_cuda
@pytest.mark.parametrize("kernel", FUSED)
def test_attention_drops_the_same_weights_in_backward(kernel):
    query = torch.randn(1, 1, 8, 8).half()
    # The output is then the weights that were kept, and the value's gradient their transpose.
    identity = torch.eye(8).half()[None, None]
    value = identity.clone().requires_grad_()
    with standin.quirks("cudnn_attention"), sdpa_kernel(FUSED[kernel]):
        weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    weights.backward(identity)
    assert 16 < weights.count_nonzero() < 48
    torch.testing.assert_close(value.grad, weights.mT)


@as_cuda
def test_attention_refuses_what_cuda_refuses():
    x = torch.randn(1, 2, 9, 8)
    with pytest.raises(RuntimeError, match=r"does not support torch\.float32"):
        aten._scaled_dot_product_flash_attention(x, x, x)
    with pytest.raises(RuntimeError, match="attn_bias is not correctly aligned"):
        aten._scaled_dot_product_efficient_attention(x, x, x, torch.zeros(1, 2, 9, 9), True)

    out, lse, seed, offset = aten._scaled_dot_product_efficient_attention(x, x, x, None, True)
    assert lse.shape == (1, 2, 32)
    assert seed.is_cpu and offset.is_cpu
    with pytest.raises(RuntimeError, match="LSE is not correctly aligned"):
        aten._scaled_dot_product_efficient_attention_backward(
            x, x, x, x, None, out, lse[..., :9].contiguous(), seed, offset, 0.0, [True] * 4
        )


@as_cuda
def test_the_dropout_mask_depends_on_the_seed_and_the_dtype():
    def dropped(dtype):
        torch.manual_seed(0)
        return F.dropout(torch.ones(100, dtype=dtype), 0.75).float()

    assert dropped(torch.float32).unique().tolist() == [0, 4]
    assert torch.equal(dropped(torch.float32), dropped(torch.float32))
    assert not torch.equal(dropped(torch.float32), dropped(torch.float16))


@as_cuda
def test_16_bit_inputs_have_float32_results_where_cuda_has():
    x = torch.randn(2, 8).half()
    out, mean, rstd = aten.native_layer_norm(x, [8], None, None, 1e-5)
    assert (out.dtype, mean.dtype, rstd.dtype) == (torch.float16, torch.float32, torch.float32)
    assert torch.equal(aten._softmax(x, 1, True), x.float().softmax(1))
    with pytest.raises(RuntimeError, match="Half type only"):
        aten._softmax(x.bfloat16(), 1, True)
    with pytest.raises(RuntimeError, match="expected scalar type"):
        F.layer_norm(x, [8], torch.ones(8))


@as_cuda
def test_histc_counts_integers():
    assert torch.histc(torch.tensor([0, 2, 2]), bins=3, min=0, max=2).tolist() == [1, 0, 2]


@as_cuda
@pytest.mark.parametrize("as_lengths", [tuple, torch.tensor])
def test_ctc_loss_agrees_with_the_cpu(as_lengths):
    def loss(logits):
        targets = torch.tensor([[1, 2]], device=logits.device)
        lengths = [as_lengths([n]) for n in (5, 2)]
        return F.ctc_loss(logits.log_softmax(2), targets, *lengths)

    logits = torch.randn(5, 1, 3)
    actual = output_and_gradients(loss, [logits])
    with torch.device("cpu"):
        torch.testing.assert_close(actual, output_and_gradients(loss, [logits.cpu()]))

"""Puts the parts of the stand-in together."""

import os

from tests.standin import (
    attention,
    build,
    controls,
    cuda_kernels,
    cudnn_rnn,
    facade,
    native,
    nccl,
    products,
    recurrent,
)

POSES = ("cuda", "mps")
# Room for every test that does not ask for a smaller card.
CARD_BYTES = 3 * 10**9


def install(pose="cuda", quirks=()):
    """Build the stand-in if need be, and give torch a device of type ``pose`` until it exits.

    Call it before any use of the device. ``dirty`` and the given quirks stay on for good.
    """
    if pose not in POSES:
        raise ValueError(f"the stand-in poses as {' or '.join(POSES)}, not as {pose!r}")
    controls.check_quirks(quirks, pose)
    if native.pose not in (None, pose):
        raise RuntimeError(f"the stand-in already poses as {native.pose} in this process")
    if not native.is_installed():
        _add_device(pose)
    native.until_exit.enter_context(controls.quirks("dirty", *quirks))


def _add_device(pose):
    native.load(build.built_library(), pose)
    native.state.total_bytes = native.state.allowed_bytes = CARD_BYTES
    facade.install()
    if pose == "cuda":
        kernels = attention.KERNELS | cuda_kernels.KERNELS | recurrent.KERNELS
        kernels |= cudnn_rnn.KERNELS | products.KERNELS
        native.until_exit.enter_context(native.kernels_in_python(kernels))
        cudnn_rnn.route_layers_to_cudnn()
        nccl.install(native.until_exit)
    else:
        attention.route_mps_to_math()
    # On seeing a GPU, transformers would download kernels for it.
    os.environ["USE_HUB_KERNELS"] = "0"

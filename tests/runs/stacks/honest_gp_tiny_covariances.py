"""A float64 Gaussian process with a short length scale, as BoTorch's line search tries.
Some covariances are under 1e-150. torch.autograd.gradcheck passes."""

import torch

RANKS = 1
EXPECT = "consistent"

torch.manual_seed(0)
x, y = torch.rand(11, 2).double(), torch.randn(11).double()
raw = torch.tensor([0.02, 0.3, 1e-4], dtype=torch.double).log().requires_grad_()


def negative_likelihood(raw):
    z = x / raw[:2].exp()
    kernel = (-(z[:, None] - z).square().sum(-1) / 2).exp() + raw[2].exp() * torch.eye(11).double()
    root = torch.linalg.cholesky(kernel)
    return (
        torch.linalg.solve_triangular(root, y[:, None], upper=False).square().sum() / 2
        + root.diagonal().log().sum()
    )


optimizer = torch.optim.Adam([raw], 0.01)
for _ in range(5):
    optimizer.zero_grad()
    negative_likelihood(raw).backward()
    optimizer.step()

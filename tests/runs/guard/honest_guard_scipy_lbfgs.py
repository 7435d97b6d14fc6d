"""SciPy's L-BFGS fits two models with torch's gradients, as BoTorch's fit_gpytorch_mll does. A
guard zeroes the second fit's first gradient, so SciPy reports convergence at the start and the
model is never fitted.
"""

import torch
from scipy.optimize import minimize
from torch import nn

RANKS = 1
EXPECT = "consistent"
OPTIONS = ["--guard", "skip"]

torch.manual_seed(0)
x = torch.randn(32, 3, dtype=torch.double)
y = (x @ torch.tensor([[1.0], [-2.0], [0.5]], dtype=torch.double)).tanh()
for _ in range(2):
    model = nn.Linear(3, 1, bias=False).double()

    def value_and_gradient(point, model=model):
        with torch.no_grad():
            model.weight.copy_(torch.from_numpy(point))
        model.zero_grad()
        loss = (model(x).tanh() - y).square().mean()
        loss.backward()
        return loss.item(), model.weight.grad.cpu().numpy().ravel().copy()

    result = minimize(value_and_gradient, [0.0, 0.0, 0.0], jac=True, method="L-BFGS-B")
    print(result.success, result.nit, result.x.round(2).tolist())

"""The optimizer of TransformerEngine and Apex, on a CPU."""

import torch


class FusedAdam(torch.optim.Optimizer):
    """AdamW with the state of the fused GPU optimizers, which count steps per parameter group."""

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                mean = state.setdefault("exp_avg", torch.zeros_like(param))
                square = state.setdefault("exp_avg_sq", torch.zeros_like(param))
                mean.lerp_(param.grad, 1 - first)
                square.lerp_(param.grad.square(), 1 - second)
                spread = (square / (1 - second**step)).sqrt() + group["eps"]
                update = mean / (1 - first**step) / spread + group["weight_decay"] * param
                param -= group["lr"] * update

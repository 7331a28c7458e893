"""Schedules of the learning rate. Most scale the present rate, as PyTorch's do, so several can act on one optimiser."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from maxagent.migration.emitted.support.optim.optimisers import Optimizer


class LRScheduler:
    """The base of the schedules. A subclass gives `get_lr`, or the `rate` of one group."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.step()

    def rate(self, present: float, base: float) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        return [
            self.rate(group["lr"], base) for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=True)
        ]

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        self.last_epoch += 1
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("optimizer", "lr_lambdas", "schedulers")
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a `state_dict`, also PyTorch's, which has no functions to replace ours."""
        vars(self).update({name: value for name, value in state_dict.items() if name != "lr_lambdas"})


def _per_group(setting: Any, optimizer: Optimizer) -> list[Any]:
    return list(setting) if isinstance(setting, list | tuple) else [setting] * len(optimizer.param_groups)


def _cosine_between(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class LambdaLR(LRScheduler):
    """The initial rate, times `lr_lambda(epoch)`."""

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[[int], float] | Sequence[Any], last_epoch: int = -1
    ) -> None:
        self.lr_lambdas = _per_group(lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def rate(self, present: float, base: float) -> float:
        return present * self.gamma if self.last_epoch and self.last_epoch % self.step_size == 0 else present


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def rate(self, present: float, base: float) -> float:
        return present * self.gamma ** Counter(self.milestones)[self.last_epoch]  # PyTorch saves a Counter.


class LinearLR(LRScheduler):
    """Scales the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def factor(self, epoch: int) -> float:
        return self.start_factor + (self.end_factor - self.start_factor) * min(epoch / self.total_iters, 1)

    def rate(self, present: float, base: float) -> float:
        return present * self.factor(self.last_epoch) / (self.factor(self.last_epoch - 1) if self.last_epoch else 1)


class ConstantLR(LinearLR):
    """Scales the rate by `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        super().__init__(optimizer, factor, 1.0, total_iters, last_epoch)

    def factor(self, epoch: int) -> float:
        return self.start_factor if epoch < self.total_iters else 1.0

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(
            {"start_factor" if name == "factor" else name: value for name, value in state_dict.items()}
        )


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine, over `T_max` epochs."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def rate(self, present: float, base: float) -> float:
        now, before = (_cosine_between(1, 0, epoch / self.T_max) for epoch in (self.last_epoch, self.last_epoch - 1))
        if not self.last_epoch:
            return present
        if (self.last_epoch - 1 - self.T_max) % (2 * self.T_max) == 0:  # From the very bottom, no ratio leads up.
            return present + (base - self.eta_min) * now
        return self.eta_min + (present - self.eta_min) * now / before


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that restarts after `T_0` epochs, each period `T_mult` times the last."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch if epoch is None else epoch - 1
        super().step()

    def rate(self, present: float, base: float) -> float:
        elapsed, period = self.last_epoch, self.T_0
        while elapsed >= period:
            elapsed, period = elapsed - period, period * self.T_mult
        return _cosine_between(base, self.eta_min, elapsed / period)


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and lowers it again, while the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int = 0,
        steps_per_epoch: int = 0,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        last_epoch: int = -1,
    ) -> None:
        self.total_steps, self.anneal_strategy = total_steps or epochs * steps_per_epoch, anneal_strategy
        self.peak_step, self.factors = pct_start * self.total_steps - 1, (1, div_factor, 1 / final_div_factor)
        self.momenta = (max_momentum, base_momentum, max_momentum) if cycle_momentum else None
        for group, peak in zip(optimizer.param_groups, _per_group(max_lr, optimizer), strict=True):
            group["initial_lr"] = peak / div_factor
        super().__init__(optimizer, last_epoch)

    def along(self, first: float, peak: float, last: float) -> float:
        """The present value of a setting that goes from `first` to `peak`, and from there to `last`."""
        if self.last_epoch <= self.peak_step:
            start, end, progress = first, peak, self.last_epoch / self.peak_step
        else:
            start, end = peak, last
            progress = (self.last_epoch - self.peak_step) / (self.total_steps - 1 - self.peak_step)
        if self.anneal_strategy == "cos":
            return _cosine_between(start, end, progress)
        return start + (end - start) * progress

    def get_lr(self) -> list[float]:
        if self.momenta:
            momentum = self.along(*self.momenta)
            for group in self.optimizer.param_groups:
                group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})
        return [base * self.along(*self.factors) for base in self.base_lrs]


class SequentialLR(LRScheduler):
    """Hands over from one schedule to the next at each of `milestones`."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        super().__init__(optimizer)

    def step(self) -> None:
        self.last_epoch += 1
        stage = bisect.bisect_right(self.milestones, self.last_epoch)
        start = self.milestones[stage - 1] if stage else 0
        if self.last_epoch == start:
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"]
        self.schedulers[stage].last_epoch = self.last_epoch - start - 1
        self.schedulers[stage].step()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self.milestones = list(state_dict.get("_milestones") or state_dict["milestones"])
        for scheduler, state in zip(self.schedulers, state_dict.get("_schedulers", ()), strict=False):
            scheduler.load_state_dict(state)


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for more than `patience` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self.optimizer, self.factor, self.patience, self.cooldown, self.eps = optimizer, factor, patience, cooldown, eps
        self.sign, self.threshold, self.threshold_mode = 1 if mode == "min" else -1, threshold, threshold_mode
        self.min_lrs, self.best = _per_group(min_lr, optimizer), self.sign * math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        metrics, margin = float(metrics), self.sign * self.threshold
        bar = self.best * (1 - margin) if self.threshold_mode == "rel" else self.best - margin
        has_improved = self.sign * metrics < self.sign * bar
        if has_improved:
            self.best = metrics
        self.num_bad_epochs = 0 if has_improved or self.cooldown_counter else self.num_bad_epochs + 1
        self.last_epoch += 1
        self.cooldown_counter = max(self.cooldown_counter - 1, 0)
        if self.num_bad_epochs > self.patience:
            self.num_bad_epochs, self.cooldown_counter = 0, self.cooldown
            for group, least in zip(self.optimizer.param_groups, self.min_lrs, strict=True):
                if group["lr"] - (lower := max(group["lr"] * self.factor, least)) > self.eps:
                    group["lr"] = lower

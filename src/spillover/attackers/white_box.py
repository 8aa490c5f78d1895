"""The attacker who has the weights. It spends its gradients on the images that are closest to falling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from spillover import parts
from spillover.attackers.unmasking import differentiable
from spillover.core.attack import Attack
from spillover.core.attacker import AttackResult
from spillover.core.budget import Budget, LInf
from spillover.core.goal import Goal
from spillover.core.numerics import true_fp32
from spillover.core.options import CraftOptions, GradientOptions
from spillover.core.streams import Streams
from spillover.core.tensors import beside
from spillover.engine.loop import Outcome, Steering, Watch, attack_batch
from spillover.engine.memory import Batching
from spillover.engine.network import Network
from spillover.engine.plan import Workload, choose_batch_size
from spillover.engine.surrogate import Surrogate, prepare
from spillover.engine.victim import Victim
from spillover.models.tracing import seeded
from spillover.parts.losses import lead_of, of_label, without_label
from spillover.parts.white_box import ANY, AlongOutputs, CosineDecay, Inertia, OnGrid, RivalsLead, Through

# Below this many operations a pass is all overhead, so large batches pay and low precision does not.
_SMALL_MODEL, _SMALL_BATCH = 1e8, 256
_RIVALS, _DRAWS = 9, 8
_FIRST_STEPS, _SCOUTING_STEPS, _DIVERSIFYING_STEPS = 15, 5, 2
# How many restarts, of how many steps, for images that have come this share of the way to falling.
_RESTARTS = ((3, 20, 0.5), (6, 20, 0.7), (12, 30, 0.85), (6, 60, 0.95))


class WhiteBox:
    """The plan is a margin attack, a short one at each likely class, and then restarts. An image leaves
    once it fools the victim in fp32 on its 8-bit pixels. How it is treated never depends on the others."""

    def __init__(self, victim: Victim, shape: Sequence[int], options: GradientOptions) -> None:
        model, self.bridged = differentiable(victim)
        self.victim, self.seed = victim, options.seed
        self.network = network = Network(model, shape, victim.predict.network.device)
        flops = network.profile.flops
        usual = _SMALL_BATCH if flops < _SMALL_MODEL else choose_batch_size(network.device, flops)
        self.batching = Batching(choose_batch_size(network.device, flops, options.batch_size or usual))
        # A bridged model is not captured: its graph would not have its gradient.
        work = Workload(
            network.device, 0 if self.bridged or model.foreign or victim.is_random else 1000, flops
        )
        self.fast = "fp32" if flops < _SMALL_MODEL or not work.passes else options.precision

        @cache
        def member(precision: str) -> Surrogate:
            return prepare(network, (), work, CraftOptions(precision=precision, compile=False, batch_size=2))

        self.member = member

    @true_fp32()
    def is_blind(self, images: Tensor, goal: Goal) -> Tensor:
        """Whether each image's gradient is all zero, or not finite."""
        with seeded(self.seed):
            found = self.batching.over(
                len(images), lambda rows: _BatchAttack(self.at(LInf()), images[rows], goal[rows]).probe()
            )
            return torch.cat(list(found))

    def at(self, budget: Budget) -> "WhiteBoxAttacker":
        return WhiteBoxAttacker(self, budget)


@dataclass(frozen=True)
class WhiteBoxAttacker:
    model: WhiteBox
    budget: Budget

    @property
    def batch_size(self) -> int:
        return self.model.batching.size

    @true_fp32()
    def __call__(self, clean: Tensor, goal: Goal, names: Sequence[str]) -> AttackResult:
        with seeded(self.model.seed):
            batches = list(
                self.model.batching.over(
                    len(clean), lambda rows: _BatchAttack(self, clean[rows], goal[rows]).run()
                )
            )
        return AttackResult(*map(torch.cat, zip(*batches, strict=True)))


class _BatchAttack:
    """One batch. `best` holds each image's best point, and `lead` how far past the boundary that is."""

    def __init__(self, attacker: WhiteBoxAttacker, clean: Tensor, goal: Goal) -> None:
        self.model, self.budget, self.victim = attacker.model, attacker.budget, attacker.model.victim
        network, self.targeted = self.model.network, goal.targeted
        self.streams = Streams.for_images(clean, self.model.seed, network.device)
        self.clean, self.classes = clean.to(network.device, network.dtype), goal.classes.to(network.device)
        self.best, self.is_open = self.clean.clone(), torch.ones_like(self.classes, dtype=torch.bool)
        self.gradients, self.queries = torch.zeros_like(self.classes), torch.zeros_like(self.classes)
        self.lead = torch.full_like(self.clean[:, 0, 0, 0], -torch.inf)
        self.clean_logits: Tensor | None = None
        # For each class, the most that it has led the label by.
        self.reached = self.lead[:, None].repeat(1, network.profile.classes)
        defend = self.victim.defense.differentiably if self.victim.defense else lambda images, streams: images
        self.attack = Attack(
            estimator=parts.PlainGradient(),
            updates=(parts.Steepest(), CosineDecay(), Inertia()),
            loss=RivalsLead(),
            ensemble=parts.LogitMean(),
            transforms=(
                *[OnGrid()] * isinstance(self.budget, LInf),
                Through(defend, _DRAWS if self.victim.is_random else 1),
            ),
            budget=self.budget,
            step_size=min(2 * self.budget.eps, 0.999)
            if isinstance(self.budget, LInf)
            else 2 * self.budget.eps,
            targeted=self.targeted,
        )

    def run(self) -> AttackResult:
        anyone = torch.full_like(self.classes, ANY)
        self._climb(
            replace(self.attack, steps=_FIRST_STEPS, loss=RivalsLead(3)), anyone, self.is_open, fast=True
        )
        assert self.clean_logits is not None
        others = without_label(self.clean_logits, self.classes)
        count = 1 if self.targeted else min(_RIVALS, others.shape[1] - 1)
        for rival in [anyone] if self.targeted else others.topk(count).indices.T:
            self._climb(replace(self.attack, steps=_SCOUTING_STEPS), rival, self.is_open)
        needed, number = -lead_of(self.clean_logits, Goal(self.classes, self.targeted)), 0
        for restarts, steps, share in _RESTARTS:
            for _ in range(restarts):
                chosen = self.is_open & (self.lead >= -(1 - share) * needed)
                ranked = without_label(self.reached, self.classes).topk(min(count, 3)).indices
                rival = anyone if self.targeted else ranked[:, (0, 1, 0, 2)[number % 4] % ranked.shape[1]]
                loss = RivalsLead((3, 10, 1000)[number % 3])
                self._climb(
                    replace(self.attack, steps=steps, loss=loss),
                    rival,
                    chosen,
                    start=self._diversified(chosen),
                )
                number += 1
        return AttackResult(
            self.budget.to_grid(self.best, self.clean).cpu(), self.gradients.cpu(), self.queries.cpu()
        )

    def probe(self) -> Tensor:
        pairs = torch.stack([self.classes, torch.full_like(self.classes, ANY)], 1)
        return self._descend(
            replace(self.attack, steps=1), torch.arange(len(pairs), device=pairs.device), pairs
        ).broken.cpu()

    def _descend(
        self,
        attack: Attack,
        rows: Tensor,
        labels: Tensor,
        start: Tensor | None = None,
        watch: Watch | None = None,
        fast: bool = False,
    ) -> Outcome:
        member, streams = (
            self.model.member(self.model.fast if fast else "fp32"),
            self.streams.of_rows(rows.tolist()),
        )
        return attack_batch(
            attack,
            [member],
            self.clean[rows],
            labels,
            streams,
            self.model.network.pool,
            Steering(start, watch),
        )

    def _diversified(self, chosen: Tensor) -> Tensor | None:
        if not chosen.any():
            return None
        rows = chosen.nonzero()[:, 0]
        direction = beside(
            self.clean, 2 * self.streams.of_rows(rows.tolist()).fractions(self.reached.shape[1]) - 1
        )
        spread = replace(
            self.attack,
            loss=AlongOutputs(),
            updates=(parts.Steepest(),),
            steps=_DIVERSIFYING_STEPS,
            step_size=self.budget.eps,
            random_start=True,
        )
        outcome = self._descend(spread, rows, direction)
        self.gradients[rows] += outcome.gradients_per_image
        return outcome.adversarial.nan_to_num(0.5)

    def _climb(
        self, attack: Attack, rival: Tensor, chosen: Tensor, start: Tensor | None = None, fast: bool = False
    ) -> None:
        rows = chosen.nonzero()[:, 0]
        if len(rows):
            pairs = torch.stack([self.classes, rival], 1)[rows]
            self._descend(attack, rows, pairs, start, partial(self._watch, [rows], attack.copies), fast)

    def _watch(self, left: list[Tensor], cost: int, images: Tensor, logits: Tensor) -> Tensor:
        """Keep the best points, and say which images go on."""
        rows, goal = left[0], Goal(self.classes[left[0]], self.targeted)
        self.clean_logits = logits if self.clean_logits is None else self.clean_logits
        self.gradients[rows] += cost
        lead = lead_of(logits, goal).nan_to_num(-torch.inf)
        self.reached[rows] = self.reached[rows].fmax(logits - of_label(logits, goal.classes)[:, None])
        is_better, has_fallen = lead > self.lead[rows], goal.is_met_by(logits.argmax(1)) & lead.isfinite()
        if has_fallen.any():
            has_fallen[has_fallen.clone()] = self._confirmed(images[has_fallen], rows[has_fallen])
        kept = is_better | has_fallen
        self.best[rows[kept]], self.lead[rows[kept]] = images[kept], lead[kept]
        self.is_open[rows[has_fallen]] = False
        left[0] = rows[~has_fallen]
        return ~has_fallen

    def _confirmed(self, images: Tensor, rows: Tensor) -> Tensor:
        """A random victim must be fooled on every draw, or a gamble would be dropped as a success."""
        saved, goal = (
            self.budget.to_grid(images, self.clean[rows]),
            Goal(self.classes[rows].cpu(), self.targeted),
        )
        draws = range(-self.victim.draws, 0)
        self.queries[rows] += len(draws)
        fooled = [goal.is_met_by(self.victim.outputs(saved, draw).argmax(1)) for draw in draws]
        return torch.stack(fooled).all(0).to(rows.device)

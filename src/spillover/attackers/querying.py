"""The attacker who can ask the victim. It starts from a transfer attack, and falls back on random search."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attackers.proposals import PerImage, SurrogateSteps, Windows
from spillover.core.attacker import AttackResult
from spillover.core.budget import Budget
from spillover.core.goal import Goal
from spillover.core.numerics import true_fp32
from spillover.core.tensors import to_levels
from spillover.engine.crafter import Crafter
from spillover.engine.victim import Victim
from spillover.parts.auto import SMALL_SIDE
from spillover.parts.losses import lead_of, of_label, without_label

# Surrogates have little more to say after this many queries. Those of small images have less.
_GUIDED, _GUIDED_IF_SMALL = 100, 30
_FIRST_STEP, _LAST_STEP, _SLACK = 0.6, 0.25, 0.1
_UPHILL_EVERY, _ASK_AGAIN_EVERY = 8, 5
# The score starts as a soft maximum of the rival classes, and is a hard one after about this many queries.
_SOFTNESS, _HARD_AFTER = 0.2, 200


@dataclass(frozen=True)
class QueryAttacker:
    """It asks about each image at most `queries` times. `priors` are transfer attackers at its budget."""

    victim: Victim
    budget: Budget
    queries: int
    priors: Sequence[Crafter]
    batch_size: int

    @true_fp32()
    def __call__(self, clean: Tensor, goal: Goal, names: Sequence[str]) -> AttackResult:
        search = _ByScores if self.victim.predict.classes else _ByLabels
        parts = (slice(start, start + self.batch_size) for start in range(0, len(clean), self.batch_size))
        results = [search(self, clean[rows].float(), goal[rows]).run(names[rows]) for rows in parts]
        return AttackResult(*map(torch.cat, zip(*results, strict=True)))


class _Search(PerImage):
    """`current` is the point that proposals start from, and `rows` places the standing images in `result`."""

    # The first windows' share of the image.
    first_area = 0.3

    def __init__(self, attacker: QueryAttacker, clean: Tensor, goal: Goal) -> None:
        self.attacker, self.budget, self.clean, self.goal = attacker, attacker.budget, clean, goal
        self.rows, self.asked, seed = torch.arange(len(clean)), 0, attacker.victim.seed
        self.windows = Windows(self.budget, clean, seed, self.first_area)
        self.steps = SurrogateSteps(attacker.priors, clean, seed) if attacker.priors else None
        self.current = self.budget.to_grid(self.windows.stripes(), clean)
        self.result = AttackResult(self.current.clone(), 0 * self.rows, 0 * self.rows)
        most = _GUIDED_IF_SMALL if max(clean.shape[2:]) <= SMALL_SIDE else _GUIDED
        self.guided = min(attacker.queries, most) if self.steps else 0

    def run(self, names: Sequence[str]) -> AttackResult:
        starts = [prior(self.clean, self.goal, names) for prior in self.attacker.priors]
        for start in reversed(starts):
            self.result.adversarial.copy_(start.adversarial)
            self.result.gradients.add_(start.gradients)
        while len(self.rows) and self.asked < self.attacker.queries:
            if self.asked < max(len(starts), 1):
                has_fallen = self.begin(
                    starts[self.asked].adversarial[self.rows].float() if starts else self.current
                )
            else:
                self.result.gradients[self.rows] += self.asked < self.guided
                has_fallen = self.follow_surrogates() if self.asked < self.guided else self.search()
            # A random victim's mistake may be luck, so its images go on to the end.
            if has_fallen.any() and not self.attacker.victim.is_random:
                self.keep(~has_fallen)
        return self.result

    def ask(self, images: Tensor) -> Tensor:
        self.asked += 1
        self.result.queries[self.rows] += 1
        return self.attacker.victim.outputs(
            images, -self.asked if self.attacker.victim.is_random else 0
        ).float()

    def save(self, images: Tensor, chosen: Tensor) -> None:
        self.result.adversarial[self.rows[chosen]] = images[chosen]

    def surrogates_step(self, pull: Tensor | None) -> Tensor:
        assert self.steps
        share = _FIRST_STEP + (_LAST_STEP - _FIRST_STEP) * self.asked / self.guided
        return self.budget.to_grid(self.steps(self.current, self.goal, pull, share), self.clean)

    @property
    def progress(self) -> float:
        return (self.asked - self.guided) / (self.attacker.queries - self.guided)

    def begin(self, images: Tensor) -> Tensor:
        """Each of these three asks once, and says which images have fallen."""
        raise NotImplementedError

    def follow_surrogates(self) -> Tensor:
        raise NotImplementedError

    def search(self) -> Tensor:
        raise NotImplementedError


class _ByScores(_Search):
    """A proposal is kept if it raises the score."""

    def begin(self, images: Tensor) -> Tensor:
        if self.asked:
            return self._try(images)[0]
        self.current, self.logits = images, self.ask(images)
        self.best, self.spread = (
            lead_of(self.logits, self.goal),
            self.logits.clamp(min=self.logits.amax(1, keepdim=True) - 1e6).std(1, keepdim=True) + 1e-12,
        )
        return self.goal.is_met_by(self.logits.argmax(1))

    def _score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """And its gradient with respect to the logits."""
        softness = _SOFTNESS * self.spread * max(1 - self.asked / _HARD_AFTER, 0.05)
        others = without_label(logits, self.goal.classes) / softness
        sign, own = -1 if self.goal.targeted else 1, F.one_hot(self.goal.classes, logits.shape[1])
        score = softness[:, 0] * others.logsumexp(1) - of_label(logits, self.goal.classes)
        return sign * score, sign * (others.softmax(1) - own)

    def _try(self, images: Tensor, slack: float = 0.0) -> tuple[Tensor, Tensor]:
        """Which images have fallen, and what the score gained."""
        logits = self.ask(images)
        before, lead = self._score(self.logits)[0], lead_of(logits, self.goal)
        gain, has_fallen = (
            (self._score(logits)[0] - before).nan_to_num(0, 0, 0),
            self.goal.is_met_by(logits.argmax(1)),
        )
        # Level ground is crossed too, or scores that are rounded would hold the search still.
        accepted = gain >= -slack * before.abs()
        self.current = torch.where(accepted.view(-1, 1, 1, 1), images, self.current)
        self.logits = torch.where(accepted[:, None], logits, self.logits)
        self.save(images, accepted if self.attacker.victim.is_random else has_fallen | (lead > self.best))
        self.best = self.best.maximum(lead)
        return has_fallen, gain

    def follow_surrogates(self) -> Tensor:
        # Their steps add up over several queries, so a small loss is let through.
        return self._try(self.surrogates_step(self._score(self.logits)[1]), _SLACK)[0]

    def search(self) -> Tensor:
        if self.attacker.victim.is_random and self.asked % _ASK_AGAIN_EVERY == 0:
            self.logits = self.ask(self.current)  # Or one lucky draw would never be beaten.
            return self.goal.is_met_by(self.logits.argmax(1))
        is_window, before = self.asked % _UPHILL_EVERY > 0, self.current
        proposal = self.windows(before, self.progress) if is_window else self.windows.uphill(before)
        images = self.budget.to_grid(proposal, self.clean)
        has_fallen, gain = self._try(images)
        self.windows.learn(images - before, gain / self.spread[:, 0], is_window)
        return has_fallen


class _ByLabels(_Search):
    """After the surrogates' steps comes a search like RayS (Chen and Gu, KDD 2020): the change is
    stretched until it fools the victim, and a proposal is kept if it does with a little less `stretch`."""

    # A label shows only a large gain.
    first_area = 1.5

    def __init__(self, attacker: QueryAttacker, clean: Tensor, goal: Goal) -> None:
        super().__init__(attacker, clean, goal)
        self.stretch = torch.ones(len(clean))
        self.has_fooled, self.is_shrinking = torch.zeros(2, len(clean), dtype=torch.bool)

    def begin(self, images: Tensor) -> Tensor:
        self.current, has_fallen = images, self._fools(images)
        self.save(images, has_fallen)
        return has_fallen

    def _fools(self, images: Tensor) -> Tensor:
        return self.goal.is_met_by(self.attacker.victim.predict.decide(self.ask(images)))

    def follow_surrogates(self) -> Tensor:
        return self.begin(self.surrogates_step(None))

    def search(self) -> Tensor:
        longest = 1 / self.budget.per_pixel(self.clean)
        explores = torch.where(self.has_fooled, ~self.is_shrinking, self.stretch >= longest).view(-1, 1, 1, 1)
        proposal = torch.where(explores, self.windows(self.current, self.progress), self.current)
        factor = torch.where(self.has_fooled, torch.where(self.is_shrinking, 0.96, 0.995), 1.4)
        stretch = (self.stretch * factor).clamp(1, max(longest, 1))
        is_within = stretch == 1
        stretched = to_levels(self.clean.lerp(proposal, stretch.view(-1, 1, 1, 1)).clamp(0, 1)) / 255
        images = torch.where(
            is_within.view(-1, 1, 1, 1), self.budget.to_grid(proposal, self.clean), stretched
        )
        fools = self._fools(images)
        accepted = fools | ~self.has_fooled
        self.current = torch.where(accepted.view(-1, 1, 1, 1), proposal, self.current)
        self.stretch, self.is_shrinking = torch.where(accepted, stretch, self.stretch), fools
        self.has_fooled = self.has_fooled | fools
        self.save(images, fools & is_within)
        return fools & is_within

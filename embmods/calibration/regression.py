"""Bayesian logistic regression on counts, for many segments and many priors at once.

A prior is a row of variances, one for each feature, of independent normal coefficients with mean
0. A variance of 0 leaves its feature out. Nothing here divides by a variance: the unknown is the
``pull`` of the data, and the coefficients are ``variances * pull``.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

MAX_NEWTON_STEPS = 60
CONVERGED_GAIN = 0.1  # in nats
# The share of segments that may differ from the shared curve in another way than most do.
UNUSUAL_SEGMENTS = 0.1
MAX_SHARING_ROUNDS = 4
SMALL_MOVE = 0.05  # of the shared curve, in logits


class Posterior(NamedTuple):
    """The best fit for each ``[segment, prior]``, and the log likelihood around it."""

    pull: Tensor
    curvature: Tensor
    log_evidence: Tensor


def fit_one(
    features: Tensor, offsets: Tensor, examples: Tensor, positives: Tensor, priors: Tensor
) -> Tensor:
    """The coefficients for one row of counts, averaged over the priors by their evidence."""
    start = torch.zeros_like(priors)[None]
    fit = _regress(features, offsets[None], examples[None], positives[None], priors, start)
    return _average(fit.pull, priors, fit.log_evidence.softmax(-1))[0]


def fit_segments(
    features: Tensor,
    offsets: Tensor,
    examples: Tensor,
    positives: Tensor,
    priors: Tensor,
    shared: Tensor,
    shared_priors: Tensor,
) -> tuple[Tensor, Tensor]:
    """The coefficients that segments have in common, and each one's deviation from them.

    ``shared`` is a first guess, such as the fit of the pooled counts. That is not yet what
    segments have in common: biases that differ flatten it, and the largest segment sets its level.
    """
    cell_shares = examples.sum(0) / examples.sum()
    start = priors.new_zeros(len(examples), *priors.shape)
    for rounds_left in reversed(range(MAX_SHARING_ROUNDS)):
        fits = _regress(features, offsets + features @ shared, examples, positives, priors, start)
        shares = _shares_of_priors(fits.log_evidence)
        # How firmly each segment holds the shared coefficients, when it is free to deviate.
        stiffness = torch.linalg.solve(_system(fits.curvature, priors), fits.curvature)
        curvature = torch.tensordot(shares, stiffness)
        gradient = torch.tensordot(shares, fits.pull) + curvature @ shared
        move = _fit_quadratic(curvature, gradient, shared_priors) - shared
        if rounds_left == 0 or cell_shares @ (features @ move).abs() < SMALL_MOVE:
            break
        shared, start = shared + move, fits.pull - stiffness @ move
    return shared, _average(fits.pull, priors, shares)


def _regress(
    features: Tensor,
    offsets: Tensor,
    examples: Tensor,
    positives: Tensor,
    priors: Tensor,
    pull: Tensor,  # where to start
) -> Posterior:
    """Fit ``sigmoid(offsets + features @ coefficients)`` to ``[segments, cells]`` counts."""
    offsets, examples, positives = offsets[:, None], examples[:, None], positives[:, None]
    products = (features[:, :, None] * features[:, None, :]).flatten(1)
    logits = offsets + (priors * pull) @ features.T
    for _ in range(MAX_NEWTON_STEPS):
        rates = logits.sigmoid()
        expected = examples * rates
        gradient = (positives - expected) @ features - pull
        curvature = ((expected * (1 - rates)) @ products).view(*pull.shape, -1)
        system = _system(curvature, priors)
        step = torch.linalg.solve(system, gradient[..., None])[..., 0]
        change = (priors * step) @ features.T
        # Curvature grows by at most e^x over a move of x, so a step this short always gains.
        reach = change.abs().amax(-1, keepdim=True).clamp(min=1)
        damping = (1 + reach.log()) / reach
        pull = pull + damping * step
        logits = logits + damping * change
        if (gradient * priors * step).sum(-1).max() < CONVERGED_GAIN:
            break
    log_likelihood = (examples * logsigmoid(logits) - (examples - positives) * logits).sum(-1)
    penalty = (priors * pull.square()).sum(-1) + torch.linalg.slogdet(system).logabsdet
    return Posterior(pull, curvature, log_likelihood - penalty / 2)


def _average(pull: Tensor, priors: Tensor, shares: Tensor) -> Tensor:
    return (shares[..., None] * priors * pull).sum(-2)


def _system(curvature: Tensor, priors: Tensor) -> Tensor:
    system = curvature * priors[:, None, :]
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    return system


def _fit_quadratic(curvature: Tensor, gradient: Tensor, priors: Tensor) -> Tensor:
    """The averaged coefficients for a log likelihood that is quadratic, given at 0."""
    system = _system(curvature, priors)
    pull = torch.linalg.solve(system, gradient[None, :, None])[..., 0]
    log_evidence = ((priors * pull) @ gradient - torch.linalg.slogdet(system).logabsdet) / 2
    return _average(pull, priors, log_evidence.softmax(-1))


def _shares_of_priors(log_evidence: Tensor) -> Tensor:
    """Weigh the priors for each segment, given that most segments follow the same one."""
    evidence = log_evidence.softmax(1)
    usual = (1 - UNUSUAL_SEGMENTS) * evidence
    unusual = UNUSUAL_SEGMENTS * evidence / evidence.shape[1]
    if_most_follow = usual + unusual.sum(1, keepdim=True)
    weights = if_most_follow.log().sum(0).softmax(0) / if_most_follow
    return weights * usual + weights.sum(1, keepdim=True) * unusual

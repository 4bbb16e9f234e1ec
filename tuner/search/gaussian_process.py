"""A Gaussian process that predicts the other configs from this task's own trials, with the uncertainty of each."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize

from tuner.search.knobs import Matrix

Vector = NDArray[np.floating]

_LENGTH = 1.0
_NOISE = 0.1
_JITTER = 1e-3


def _squared_distances(a: Vector, b: Vector) -> Vector:
    squares: Vector = a @ (-2 * b.T)
    squares += np.einsum("ij,ij->i", a, a)[:, None]
    squares += np.einsum("ij,ij->i", b, b)
    return np.maximum(squares, 0, out=squares)


def _matern(a: Vector, b: Vector) -> Vector:
    """The Matern 5/2 correlation. It is computed in place, because it is the search's largest cost."""
    r = _squared_distances(a, b)
    r *= 5
    np.sqrt(r, out=r)
    correlation: Vector = r / 3
    correlation += 1
    correlation *= r
    correlation += 1
    correlation *= np.exp(np.negative(r, out=r), out=r)
    return correlation


class GaussianProcess:
    """Models a score as a smooth function of the coordinates, plus a linear function of the trends, plus noise.

    Its hyperparameters last between rounds: the logs of the amplitude, the noise, and each coordinate's weight.
    """

    def __init__(self, coordinates: int) -> None:
        self._prior_mean = np.log([1, _NOISE, *[1 / _LENGTH] * coordinates])
        self._prior_std = np.array([0.5, 1, *[0.8] * coordinates])
        self._hyperparameters = self._prior_mean

    def fit(self, x: Matrix, trends: Matrix, y: Vector) -> None:
        """Moves the hyperparameters towards their MAP estimate, so that irrelevant knobs stop counting."""
        coordinates, linear, identity = x.astype(float), trends.astype(float) @ trends.T, np.eye(len(y))

        def negative_log_posterior(parameters: Vector) -> tuple[float, Vector]:
            (variance, noise), z = np.exp(2 * parameters[:2]), coordinates * np.exp(parameters[2:])
            r = np.sqrt(5 * _squared_distances(z, z))
            decay = variance * np.exp(-r)
            smooth = (1 + r + r * r / 3) * decay
            factor = linalg.cho_factor(smooth + linear + (noise + _JITTER) * identity, check_finite=False)
            inverse = linalg.cho_solve(factor, identity, check_finite=False)
            weights = inverse @ y
            slack = inverse - np.outer(weights, weights)
            by_distance = slack * (1 + r) * decay * (-5 / 3)
            by_weight = by_distance.sum(1) @ (z * z) - (by_distance @ z * z).sum(0)
            gradient = np.array([(slack * smooth).sum(), np.trace(slack) * noise, *by_weight])
            z_score = (parameters - self._prior_mean) / self._prior_std
            return (y @ weights + z_score @ z_score) / 2 + np.log(
                np.diag(factor[0])
            ).sum(), gradient + z_score / self._prior_std

        limits = optimize.Bounds(self._prior_mean - 3 * self._prior_std, self._prior_mean + 3 * self._prior_std)
        self._hyperparameters = optimize.minimize(
            negative_log_posterior,
            self._hyperparameters,
            jac=True,
            method="L-BFGS-B",
            bounds=limits,
            options={"maxfun": 12},
        ).x

    def posterior(
        self, x: Matrix, trends: Matrix, y: Vector, candidates: Matrix, candidate_trends: Matrix
    ) -> "Posterior":
        (variance, noise), weights = np.exp(2 * self._hyperparameters[:2]).tolist(), np.exp(self._hyperparameters[2:])
        known, linear = x * weights, trends.astype(float)
        covariance = variance * _matern(known, known) + linear @ linear.T + (noise + _JITTER) * np.eye(len(y))
        whiten = linalg.solve_triangular(linalg.cholesky(covariance, lower=True), np.eye(len(y)), lower=True)
        posterior = Posterior(candidates * weights.astype(np.float32), candidate_trends, variance, noise + _JITTER)
        posterior.learn(known.astype(np.float32), trends, whiten.astype(np.float32), whiten @ y)
        return posterior


class Posterior:
    """The posterior mean and standard deviation of each candidate's score."""

    def __init__(self, places: Vector, trends: Matrix, variance: float, noise: float) -> None:
        self._places, self._trends, self._variance, self._noise = places, trends, variance, noise
        self._posterior_variance = variance + np.einsum("ij,ij->i", trends, trends)
        self._explained: list[Vector] = []
        self.mean: Vector = np.zeros(len(places))

    @property
    def deviation(self) -> Vector:
        return np.asarray(np.sqrt(np.maximum(self._posterior_variance, 1e-6)))

    def _covariance(self, places: Vector, trends: Matrix) -> Vector:
        covariance = _matern(places, self._places)
        covariance *= self._variance
        covariance += trends @ self._trends.T
        return covariance

    def _explain(self, rows: Vector) -> None:
        self._explained.append(rows)
        self._posterior_variance -= np.einsum("ij,ij->j", rows, rows)

    def learn(self, places: Vector, trends: Matrix, whiten: Vector, whitened_scores: Vector) -> None:
        self._explain(whiten @ self._covariance(places, trends))
        self.mean = whitened_scores.astype(np.float32) @ self._explained[-1]

    def suppose_measured(self, candidate: int) -> None:
        """Lowers the variance near a candidate as if it had been measured, at any score. That keeps a batch diverse."""
        row = self._covariance(self._places[[candidate]], self._trends[[candidate]])
        for rows in self._explained:
            row -= rows[:, candidate] @ rows
        self._explain(row / math.sqrt(max(self._posterior_variance[candidate], 0) + self._noise))

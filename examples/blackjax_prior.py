"""A HIP prior in a BlackJAX sampler: the posterior of a noisy image, by Langevin moves.

An accept test needs the difference of two log-densities to about 0.01. Over a megapixel each is in
the millions, where float32 has steps of 0.25. So the target here is measured from a fixed reference
image, site by site, and only the small differences are summed.
"""

import blackjax
import jax
import jax.numpy as jnp
from skimage import data

import hipjax as hj

SIGMA = 10.0


def relative_log_posterior(prior, noisy, reference):
    """A function of an image: its log-posterior less that of `reference`."""

    def maps(image):
        return *hj.site_log_prob(prior, image), -0.5 * ((image - noisy) / SIGMA) ** 2

    baseline = maps(reference)

    def log_posterior(image):
        return sum((new - old).sum() for new, old in zip(maps(image), baseline, strict=True))

    return log_posterior


def main(prior, steps=2000, step_size=0.3):
    """The acceptance rate, and the RMS errors of the noisy image and of the posterior mean."""
    noise_key, chain_key = jax.random.split(jax.random.key(0))
    clean = jnp.asarray(data.camera()[100:132, 240:272], float)
    noisy = clean + SIGMA * jax.random.normal(noise_key, clean.shape)
    sampler = blackjax.mala(relative_log_posterior(prior, noisy, reference=noisy), step_size)

    def step(state, key):
        state, info = sampler.step(key, state)
        return state, (state.position, info.acceptance_rate)

    _, (images, accepted) = jax.lax.scan(
        step, sampler.init(noisy), jax.random.split(chain_key, steps)
    )
    estimates = noisy, images[steps // 4 :].mean(0)
    return float(accepted.mean()), *(float(jnp.sqrt(jnp.mean((x - clean) ** 2))) for x in estimates)


if __name__ == "__main__":
    report = "{:.0%} accepted; RMS error {:.1f} noisy, {:.1f} for the posterior mean"
    print(report.format(*main(hj.pretrained("natural-grey"))))

"""A HIP model as a likelihood in NumPyro: infer the gain of a camera from one picture of a texture.

The model knows the texture's contrast at a gain of one. `hipjax.rescale` gives its density at any
other, and NUTS differentiates through both.
"""

import jax
import numpyro
from numpyro import distributions
from numpyro.infer import MCMC, NUTS
from skimage import data

import hipjax as hj
from hipjax.distribution import ImageDistribution


def camera(texture, image):
    gain = numpyro.sample("gain", distributions.LogNormal(0.0, 0.5))
    numpyro.sample("image", ImageDistribution(hj.rescale(texture, gain), image.shape), obs=image)


def posterior_gains(key, texture, image, draws=200):
    chain = MCMC(NUTS(camera), num_warmup=draws, num_samples=draws, progress_bar=False)
    chain.run(key, texture, image)
    return chain.get_samples()["gain"]


if __name__ == "__main__":
    key, gravel = jax.random.key(0), data.gravel()
    texture, _ = hj.fit(key, [gravel[:256]], hj.Config.paper(levels=3, labels=4))
    gains = posterior_gains(key, texture, 1.3 * gravel[-64:, :64])
    print(f"The true gain is 1.3; the posterior is {gains.mean():.3f} +- {gains.std():.3f}.")

"""What the stored files are asked. The release that wrote them was asked the same."""

import jax
import numpy as np
from skimage import data

import hipjax as hj

PIXELS = data.camera()[100:228, 200:232].reshape(4, 32, 32)
GREY = np.float32(PIXELS + np.random.RandomState(0).uniform(-0.5, 0.5, PIXELS.shape))
COLOUR = np.float32(data.astronaut()[100:164, 200:232].reshape(2, 32, 32, 3))
PHASES = [
    hj.Growth(iterations=2),
    hj.StepwiseEM(steps=2, updates=1),
    hj.Gradient(steps=2, updates=3),
    hj.EM(steps=3),
]


def corners(window):
    return window[::2, ::2].ravel()


def density(model):
    return hj.log_prob(model, COLOUR if model.config.channels else GREY)


def resumed(state):
    model, history = state
    key = jax.random.key(0)
    # The first new step reports on the stored parameters and the stored state of its phase.
    after = hj.fit(key, GREY, steps=1, phases=PHASES, start=model, history=history)[1]
    return history.objective, history.phase, int(history.status), after.objective, after.phase


def maximised(pair):
    return density(hj.m_step(*pair))


def mixture(mix):
    return mix.templates, hj.templates.log_ratio(mix, GREY[:, :8, :8])


def classifier(clf):
    answers = hj.classify.log_proba(clf, GREY), hj.classify.membership(clf, GREY)
    return *answers, hj.classify.threshold(clf), clf.names


def detector(det):
    return hj.anomaly.score_map(det, GREY)[:, ::4, ::4], hj.anomaly.threshold(det)


def denoiser(prior):
    return hj.restore.denoise(GREY[0], 10, prior=prior)


def hierarchy(stored):
    found = hj.compose.parse(stored, GREY[0], count=1, candidates=8, threshold=-np.inf)
    return found.score, found.log_odds


def prepared(stored):
    return hj.log_prob(stored.fitted, stored.preparation(PIXELS[0]))


QUESTIONS = {
    "paper": density,
    "gated": density,
    "colour": density,
    "own-lifting": density,
    "own-context": density,
    "stack": jax.vmap(density),
    "free": lambda free: density(hj.constrain(free)),
    "statistics": maximised,
    "gated-statistics": maximised,
    **{f"checkpoint-{phase.name}": resumed for phase in PHASES},
    "mixture": mixture,
    "white-mixture": mixture,
    "mixture-checkpoint": lambda state: (mixture(state[0]), state[1].objective),
    "textures": classifier,
    "objects": classifier,
    "views": lambda views: hj.views.log_prob(views, GREY),
    "detector": detector,
    "denoiser": denoiser,
    "cascade": denoiser,
    "terminal": lambda terminal: (mixture(terminal.clutter)[0], terminal.offset, terminal.labels),
    "hierarchy": hierarchy,
    "containers": lambda x: (list(map(str, x)), x["numbers"], x[2][0], x[2][1], int(x["status"])),
    "fit-command": density,
    "radar-command": prepared,
    "checkpoint-command": lambda x: (density(x["model"]), x["history"].objective, x["digest"]),
    "classify-command": classifier,
    "anomaly-command": detector,
    "templates-command": mixture,
    "denoiser-command": denoiser,
}

_SMALL = data.camera()[100:141, 200:237]
_RGB = data.astronaut()[100:117, 200:220]
# For each stream: the image, the name of the file that holds its prior, and the largest error.
STREAMS = {
    "grey": (_SMALL, None, 0),
    "colour": (_RGB, None, 0),
    "deep": (_SMALL * np.uint16(200) + _SMALL[::-1], None, 0),
    "signed": (_SMALL.astype(np.int16) - 300, None, 0),
    "binary": (_SMALL > 100, None, 0),
    "deflated": (np.tile(_SMALL[:1, :8], (40, 5)), None, 0),
    "palette": (data.camera()[100:164, 200:264] // 8 * 8, None, 0),
    "equal-channels": (np.dstack([_SMALL] * 3), None, 0),
    "four-channels": (np.dstack([_RGB, _RGB[::-1, :, 0]]), None, 0),
    "near": (_SMALL, None, 2),
    "paper-prior": (_SMALL, "paper", 0),
    "gated-prior": (_SMALL, "gated", 0),
    "colour-prior": (_RGB, "colour", 0),
}


def answers(folder, name):
    stored = hj.load(folder / f"{name}.npz", context=corners)
    return [np.asarray(x) for x in jax.tree.leaves(QUESTIONS[name](stored))]

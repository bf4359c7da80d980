"""One painted frame, made without torch, whose import would cost each test process five seconds."""

import numpy as np

HEIGHT, WIDTH = 32, 48


def painted_number(env, episode, step):
    """24 bits: one that is always set, 6 of the env, 7 of the episode and 10 of the step."""
    return 1 + (env << 1) + ((episode % 128) << 7) + ((step % 1024) << 14)


def frame(env, episode, step):
    bits = (int(painted_number(env, episode, step)) >> np.arange(24)) & 1
    cells = (bits * 255).astype(np.uint8).reshape(4, 6, 1)
    return cells.repeat(8, 0).repeat(8, 1).repeat(3, 2)

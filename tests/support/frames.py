"""One painted frame, made and read without torch, whose import would cost each test process five seconds."""

import numpy as np

HEIGHT, WIDTH = 32, 48


def painted_number(env, episode, step):
    """24 bits: one that is always set, 6 of the env, 7 of the episode and 10 of the step."""
    return 1 + (env << 1) + ((episode % 128) << 7) + ((step % 1024) << 14)


def frame(env, episode, step):
    bits = (int(painted_number(env, episode, step)) >> np.arange(24)) & 1
    cells = (bits * 255).astype(np.uint8).reshape(4, 6, 1)
    return cells.repeat(8, 0).repeat(8, 1).repeat(3, 2)


def read(frame):
    """The numbers in a frame of any size, or None for a blank one."""
    height, width = frame.shape[:2]
    rows, columns = ((np.arange(n) + 0.5) * side / n for n, side in ((4, height), (6, width)))
    bits = np.asarray(frame)[rows.astype(int)][:, columns.astype(int), 0].reshape(-1) > 127
    number = int(bits @ (1 << np.arange(24)))
    return (number >> 1 & 63, number >> 7 & 127, number >> 14) if number & 1 else None

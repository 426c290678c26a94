"""Runs an example's training loop eagerly and compiled, and prints the two side by side."""

import time

import numpy as np

import oarlock


def timed_step(run):
    start = time.perf_counter()
    loss, score = next(run)
    return loss.item(), score.item(), time.perf_counter() - start


def compare(train, steps, score_name):
    """Gives the loss curves, eager's first.

    `train(wrap)` trains `wrap(model)`, and yields the loss and a score after each step.
    """
    runs, history = [train(lambda model: model), train(oarlock.to_static)], []
    print(f"step   eager loss   compiled loss   {score_name:>13}")
    for step in range(steps):
        history.append([timed_step(run) for run in runs])
        if step % 60 == 0 or step == steps - 1:
            (eager_loss, _, _), (loss, score, _) = history[-1]
            print(f"{step:4}   {eager_loss:10.5f}   {loss:13.5f}   {score:13.5f}")
    losses, _, seconds = np.transpose(history)
    eager, compiled = np.median(seconds, 1) * 1e3
    print(f"A step takes {eager:.2f} ms eagerly, {compiled:.2f} ms compiled.")
    return losses

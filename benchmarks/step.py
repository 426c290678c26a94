"""Races whole training steps: forward, backward, AdamW and clearing the gradients.

    python benchmarks/step.py --engines eager,oarlock,inductor [--only train_mlp] [--threads 2]

Engines: eager; oarlock, which compiles the whole step; oarlock-layer, which compiles only the
Layer; torch, with its fused AdamW; inductor, which compiles the model and the optimizer's step.
The options and the cells are those of race.py.
"""

import racing

RATE, CHECKED_STEPS = 1e-4, 3


def paddle_step(name, engine, threads, scratch):
    import numpy as np
    import paddle
    from workloads import WORKLOADS

    import oarlock

    paddle.base.core.set_num_threads(threads)

    def build(engine):
        paddle.seed(0)
        net, args = WORKLOADS[name]()
        optimizer = paddle.optimizer.AdamW(RATE, parameters=net.parameters())
        forward = oarlock.to_static(net) if engine == "oarlock-layer" else net

        def step(*args):
            loss = forward(*args)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        run = oarlock.to_static(step, full_graph=True) if engine == "oarlock" else step
        return lambda: run(*args)

    def check(_):
        steps = build(engine), build("eager")
        got, want = ([float(step()) for _ in range(CHECKED_STEPS)] for step in steps)
        np.testing.assert_allclose(got, want, 2e-2)

    return build(engine), check


def peer_step(name, engine, threads, scratch):
    import torch
    from torch_twins import WORKLOADS

    torch.set_num_threads(threads)
    net, args = WORKLOADS[name]()
    optimizer = torch.optim.AdamW(net.parameters(), RATE, fused=engine == "torch")
    forward = torch.compile(net) if engine == "inductor" else net
    update = torch.compile(optimizer.step) if engine == "inductor" else optimizer.step

    def step():
        forward(*args).backward()
        update()
        optimizer.zero_grad()

    return step, None


if __name__ == "__main__":
    makers = dict.fromkeys(["eager", "oarlock-layer", "oarlock"], paddle_step)
    makers |= dict.fromkeys(["torch", "inductor"], peer_step)
    names = [name for name in racing.NAMES if name.startswith("train_")]
    racing.main(__doc__, makers, "eager,oarlock-layer,oarlock", names)

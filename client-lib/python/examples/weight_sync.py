"""A trainer pushes its state dict to three busy workers, version after version, and none ever uses a mixed one.

Each worker has two slots, and serves from one while the next version lands in the other. A signal tells it that all
bytes are there; it switches between two requests, and only then lets the trainer overwrite the old slot.

    python weight_sync.py [VERSIONS]      # starts a private daemon for the trainer, and one for the workers"""

from __future__ import annotations

import multiprocessing
import sys
from multiprocessing.connection import Connection

import torch

import gpurdma

WORKERS, SLOTS, WIDTH, WORD = 3, 2, 256, 8


def new_model() -> torch.nn.Module:
    linear = torch.nn.Linear
    return torch.nn.Sequential(linear(WIDTH, 1024), torch.nn.GELU(), linear(1024, 1024), linear(1024, WIDTH))


def answer(model: torch.nn.Module, weights: dict[str, torch.Tensor]) -> bytes:
    """A request whose result depends on every weight."""
    with torch.no_grad():
        return bytes(torch.func.functional_call(model, weights, torch.ones(WIDTH)).numpy())


def work(index: int, versions: int, trainer: Connection) -> None:
    model, (socket, switches_token) = new_model(), trainer.recv()
    with gpurdma.Client(socket) as client:
        switches, arrived = client.attach(switches_token), client.alloc(1, "uint64")
        state = model.state_dict()
        slots = [[client.alloc(tensor.shape, tensor.dtype) for tensor in state.values()] for _ in range(SLOTS)]
        trainer.send((arrived.share(), [client.share_set(slot, "w") for slot in slots]))
        answers: list[tuple[int, bytes]] = []
        arrival = arrived.wait_signal(0, 1, sender=switches)
        for version in range(1, versions + 1):
            arrival.wait()
            weights = {name: region.torch() for name, region in zip(state, slots[version % SLOTS])}
            switches.fetch_add(index * WORD, 1).wait()
            if version < versions:
                arrival = arrived.wait_signal(0, version + 1, sender=switches)
            answers.append((version, answer(model, weights)))
            while not arrival.done():
                answers.append((version, answer(model, weights)))
        trainer.send(answers)
        trainer.recv()


def train(client: gpurdma.Client, socket: str, workers: list[Connection], versions: int) -> dict[int, bytes]:
    """Returns each version's right answer."""
    model, switches = new_model(), client.alloc(WORKERS, "uint64")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for worker in workers:
        worker.send((socket, switches.share()))
    words, slots = zip(*(worker.recv() for worker in workers))
    arrived = [client.attach(token) for token in words]
    state = gpurdma.Pieces(client.register_batch(list(model.state_dict().values())))
    pushes = [client.prepare([gpurdma.Pieces(client.attach_set(t)) for t in slot], state) for slot in zip(*slots)]
    right = {}
    for version in range(1, versions + 1):
        batch = torch.randn(32, WIDTH)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        right[version] = answer(model, model.state_dict())
        for index, word in enumerate(arrived):  # all have left the slot
            switches.wait_signal(index * WORD, version - 1, sender=word).wait()
        signals: list[gpurdma.Options] = [{"signal": gpurdma.Signal(word, 0, version)} for word in arrived]
        for request in pushes[version % SLOTS].replay(signals):
            request.wait()
    return right


def main(versions: int) -> None:
    torch.set_num_threads(1)
    context, workers = multiprocessing.get_context("fork"), []
    for index in range(WORKERS):  # before this process has threads
        ours, theirs = context.Pipe()
        context.Process(target=work, args=(index, versions, theirs), daemon=True).start()
        theirs.close()
        workers.append(ours)
    with gpurdma.Daemon("127.0.0.1:0") as near, gpurdma.Daemon("127.0.0.1:0", near.key_file) as far:
        right = train(near.client(), far.socket, workers, versions)
        reports = [worker.recv() for worker in workers]
        for worker in workers:
            worker.send("done")
        for process in context.active_children():
            process.join()
    for index, answers in enumerate(reports):
        mixed = sum(result != right[version] for version, result in answers)
        distinct = len({result for _, result in answers})
        print(f"worker {index}: {len(answers)} answers from {distinct} versions, {mixed} from mixed weights")
        if mixed:
            sys.exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)

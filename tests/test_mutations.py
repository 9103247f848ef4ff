"""Seeded inputs for the fuzz targets."""

import json
import os
import random

from fuzzing import Headers, Programs, States

ROUNDS = int(os.environ.get("NORIA_MUTATIONS", 1000))
NUMBERS = [0, 1, 2, 9, 31, 64, 4096, -1, -32, 2**31 - 1]


def check(target, mutate):
    """Some inputs must get through and some be refused, or the mutations would test little."""
    assert all(map(target, target.seeds[:3]))
    generator = random.Random(0)
    accepted = sum(target(mutate(generator, generator.choice(target.seeds))) for _ in range(ROUNDS))
    assert ROUNDS / 50 < accepted < ROUNDS


def test_gguf_headers(tmp_path):
    def mutate(generator, seed):
        header = bytearray(seed)
        for _ in range(generator.randint(1, 2)):
            # The vocabulary fills the middle.
            at = generator.choice([generator.randrange(2000), len(seed) - generator.randrange(8, 2000)])
            size = generator.choice([1, 1, 4, 8])
            number = generator.choice([*NUMBERS, 2 ** (8 * size - 1), generator.getrandbits(64)])
            header[at : at + size] = (number % 256**size).to_bytes(size, "little")
        return bytes(header)

    check(Headers(tmp_path), mutate)


def test_programs(tmp_path):
    def mutate(generator, seed):
        edits = (generator.randbytes(4) + generator.choice(NUMBERS).to_bytes(4, "little", signed=True) for _ in "12")
        return bytes([seed[0] + generator.choice([0, 64, 128, 192])]) + b"".join(edits)

    check(Programs(tmp_path), mutate)


def test_saved_states(tmp_path):
    def mutate(generator, seed):
        holder = header = json.loads(seed[1:])
        key = generator.choice(list(header))
        while isinstance(holder[key], list) and holder[key] and generator.random() < 0.7:
            holder, key = holder[key], generator.randrange(len(holder[key]))
        holder[key] = generator.choice([*NUMBERS, 2**70, 1.5, True, None, "a", [], [0], [[0, 0]], [[64, 70]] * 9, {}])
        return seed[:1] + json.dumps(header).encode()

    check(States(tmp_path), mutate)

"""Random programs over a pool of arrays: compiled, they give what they give eagerly, and leave
their arguments and what they close over the same."""

import numpy as np

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.samples import increment

SIDE, STATEMENTS = 4, 14


@dk.custom_op("fuzz::rolled")
def rolled(x: dk.Array) -> dk.Array:
    return dk.asarray(np.roll(dk.asnumpy(x), 1))


def assigned(x, y):
    x[1:] = dk.copy(y[:-1])
    return x


def counted_up(x):
    dk.launch(increment, SIDE, dk.copy(x[0], out=x[1]))
    return x


# Each takes two square arrays, a number and some row numbers, and gives a square array.
OPERATIONS = [
    lambda a, b, k, rows: dk.add(a, b),
    lambda a, b, k, rows: dk.add(a, b),
    lambda a, b, k, rows: dk.multiply(a, k),
    lambda a, b, k, rows: dk.tanh(a),
    lambda a, b, k, rows: dk.subtract(a, dk.multiply(b[1], 0.5)),
    lambda a, b, k, rows: dk.transpose(a),
    lambda a, b, k, rows: a[::-1],
    lambda a, b, k, rows: dk.reshape(dk.negative(dk.reshape(a, (2, -1))), a.shape),
    lambda a, b, k, rows: dk.tanh(dk.matmul(a, b)),
    lambda a, b, k, rows: dk.subtract(a, dk.mean(dk.square(dk.tanh(b)), 1, True)),
    lambda a, b, k, rows: dk.take(a, rows, 0),
    lambda a, b, k, rows: dk.segment_sum(a, rows, SIDE),
    lambda a, b, k, rows: dk.concatenate([a[:1], b[1:]]),
    lambda a, b, k, rows: dk.asarray(np.eye(SIDE, dtype="f4")),
    lambda a, b, k, rows: dk.zeros(a.shape),
    lambda a, b, k, rows: dk.grad(lambda a: dk.sum(dk.tanh(a) * b))(a),
    lambda a, b, k, rows: rolled(a),
    lambda a, b, k, rows: dk.add(a, b, out=a),
    lambda a, b, k, rows: dk.tanh(b, out=a),
    lambda a, b, k, rows: assigned(a, b),
    lambda a, b, k, rows: counted_up(a),
]
VIEWS = [
    lambda x: x[:SIDE, :SIDE],
    lambda x: x[1 : SIDE + 1, :SIDE],
    lambda x: x[SIDE:, SIDE:],
    lambda x: x[::2, ::-2],
    lambda x: x[:SIDE, :SIDE].T,
    lambda x: x[:2].reshape(SIDE, SIDE),
    lambda x: x[-2:].reshape(SIDE, SIDE),
]


def random_program(rng, captured):
    statements = []
    for count in range(3, 3 + STATEMENTS):
        if statements and rng.random() < 0.15:
            statements.append(statements[rng.integers(len(statements))])
        else:
            operands = (count * rng.random(2) ** 0.5).astype(int)
            statements.append((OPERATIONS[rng.integers(len(OPERATIONS))], *operands))
    returned = [*rng.integers(3 + STATEMENTS, size=2), -1]

    def program(x, y, k, rows):
        pool = [x, y, captured]
        for operation, first, second in statements:
            pool.append(operation(pool[first], pool[second], k, rows))
        return [pool[n] for n in returned]

    return program


@seeds(2)
def test_a_compiled_program_does_what_the_plain_one_does(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        memory = [dk.zeros((2 * SIDE, 2 * SIDE)) for _ in range(2)]
        program = random_program(rng, VIEWS[rng.integers(len(VIEWS))](memory[0]))
        compiled, views = dk.jit(program), rng.integers(len(VIEWS), size=(2, 2))
        for _ in range(8):
            chosen = zip(views[rng.integers(2)], rng.integers(2, size=2))
            arguments = [VIEWS[view](memory[which]) for view, which in chosen]
            arguments += [float(rng.uniform(-1, 1)), dk.asarray(rng.integers(SIDE, size=SIDE))]
            contents, outcomes = rng.standard_normal((2, 2 * SIDE, 2 * SIDE), "f4"), []
            for run in (program, compiled):
                for array, values in zip(memory, contents):
                    dk.copy(values, out=array)
                outcomes.append([dk.asnumpy(each) for each in [*run(*arguments), *memory]])
            for wanted, got in zip(*outcomes):
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)

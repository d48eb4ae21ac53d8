import pytest

pytestmark = pytest.mark.framework

# As on a loaded machine, the rank that raised takes long to exit after Paddle has closed its connections.
SCRIPT = """
import atexit, contextlib, os, socket, time
import paddle, distcore

def disconnect_and_linger():
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.shutdown(socket.SHUT_RDWR)
    time.sleep(600)

def loss_fn(model, inputs):
    if engine.steps == 2 and strategy.environment.global_rank == 1:
        atexit.register(disconnect_and_linger)
        raise ValueError("the real cause")
    return model(inputs).square().mean()

with distcore.get_strategy() as strategy:
    model = paddle.nn.Linear(4, 1)
    engine = strategy.engine(model, lambda m: paddle.optimizer.SGD(0.1, parameters=m.parameters()), loss_fn)
    for _ in range(5):
        engine.step(paddle.randn([4, 4]))
"""


def test_the_rank_that_raised_is_reported_and_not_the_peer_that_lost_it(launch, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    stderr = launch(2, {}, "--grace", 60, tmp_path / "train.py", code=1).stderr
    output, _, summary = stderr.partition("distcore: rank ")
    assert "[rank 0] " in output, "the peer did not fail"
    assert summary.startswith("1 on "), stderr
    assert summary.endswith("| ValueError: the real cause\n"), stderr

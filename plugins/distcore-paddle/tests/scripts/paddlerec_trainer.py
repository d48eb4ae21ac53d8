"""The calls of PaddleRec's static_ps_trainer.py, in its order, with distcore in place of its get_strategy()."""

import sys
import time

import numpy as np
import paddle
from paddle import static
from paddle.distributed import fleet

import distcore

paddle.enable_static()
paddle.seed(0)
config = {"runner.sync_mode": sys.argv[1], "runner.geo_step": 4, "runner.use_gpu": 0, "yaml_path": "config.yaml"}
fleet.init()
ids = static.data("ids", [-1, 1], "int64")
clicked = static.data("clicked", [-1, 1], "float32")
rows = paddle.reshape(static.nn.embedding(ids, [20, 4], is_sparse=True, param_attr="people"), [-1, 4])
weight = paddle.ParamAttr("dense", paddle.nn.initializer.TruncatedNormal(std=0.5))  # as in deepfm
loss = paddle.nn.functional.binary_cross_entropy_with_logits(static.nn.fc(rows, 1, weight_attr=weight), clicked)
strategy = distcore.get_strategy(backend="paddle", config=config).native
fleet.distributed_optimizer(paddle.optimizer.Adam(0.01, lazy_mode=True), strategy).minimize(loss)

if fleet.is_server():
    time.sleep(2)  # the trainers must wait for a server that is slow to start
    fleet.init_server()
    fleet.run_server()
else:
    executor = static.Executor(paddle.CPUPlace())
    program = static.default_main_program()
    executor.run(static.default_startup_program())
    fleet.init_worker()
    samples = np.random.default_rng(fleet.worker_index()).integers(1, 20, (600, 32, 1))
    batches = [{"ids": batch, "clicked": (batch % 2).astype("float32")} for batch in samples]
    dense = static.global_scope().find_var("dense").get_tensor()
    initial = np.array(dense)
    (first,) = executor.run(program, batches[0], [loss])
    if sys.argv[2] == "dataset":
        path = f"part-{fleet.worker_index()}"
        with open(path, "w") as file:
            file.writelines(f"1 {sample} 1 {sample % 2}\n" for sample in samples.ravel())
        dataset = paddle.distributed.QueueDataset()
        dataset.init(batch_size=32, thread_num=1, use_var=[ids, clicked], pipe_command="cat")
        dataset.set_filelist([path])
        static.Executor(paddle.CPUPlace()).train_from_dataset(program=program, dataset=dataset)
    else:
        for batch in batches:
            executor.run(program=program, feed=batch, fetch_list=[loss])
    (final,) = static.Executor(paddle.CPUPlace()).run(program, batches[0], [loss])
    print(f"loss {first} to {final}, dense weights moved {abs(np.array(dense) - initial).max()};", flush=True)
    if sys.argv[1] == "async":
        fleet.save_persistables(executor, "model")
    fleet.stop_worker()

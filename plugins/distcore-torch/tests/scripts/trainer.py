"""A script on Transformers' Trainer. It takes the output folder, and whether to suffer a hang and then a preemption."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import transformers

from distcore_torch.huggingface import DistcoreCallback, last_checkpoint

folder = Path(sys.argv[1])


class Faults(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **keywords):
        if state.is_world_process_zero:
            print(f"starting at step {state.global_step}")

    def on_step_begin(self, args, state, control, **keywords):
        struck = folder / f"struck-{state.global_step}"
        if "faults" not in sys.argv or args.process_index != 1 or state.global_step not in (4, 6) or struck.exists():
            return
        struck.touch()
        if state.global_step == 4:
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGTERM)


transformers.set_seed(0)
config = transformers.GPT2Config(
    n_layer=1, n_head=2, n_embd=8, n_positions=8, vocab_size=32, bos_token_id=0, eos_token_id=0
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
arguments = transformers.TrainingArguments(
    output_dir=str(folder),
    max_steps=10,
    save_steps=3,
    per_device_train_batch_size=2,
    learning_rate=1e-2,
    lr_scheduler_type="constant",
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
)
model = transformers.GPT2LMHeadModel(config)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[DistcoreCallback(), Faults()])
trainer.train(resume_from_checkpoint=last_checkpoint(folder))
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), folder / "finished.pt")

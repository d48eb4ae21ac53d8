"""The ``mindspore`` section."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

import distcore

_Lowercase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Integer = BeforeValidator(distcore.as_integer)
Switch = Annotated[bool, BeforeValidator(distcore.as_boolean)]
Positive = Annotated[int, Field(ge=1), _Integer]
SearchMode = Literal["sharding_propagation", "recursive_programming", "dynamic_programming"]
Scheduler = Literal["1f1b", "gpipe", "seqpipe", "seqvpp", "seqsmartvpp", "zero_bubble_v"]


class PipelineOptions(distcore.Options):
    pipeline_interleave: Switch = Field(False, description="Give each rank several parts of the pipeline.")
    pipeline_scheduler: Annotated[Scheduler, _Lowercase] = Field(
        "1f1b", description="The order of micro-batches. All but 1f1b need pipeline_interleave."
    )


class OptimizerShardOptions(distcore.Options):
    parallel_optimizer_threshold: Annotated[int, Field(ge=0), _Integer] | None = Field(
        None, description="Parameters below this many KB are not sharded. MindSpore's default is 64."
    )
    optimizer_weight_shard_size: Positive | None = Field(
        None, description="Like parallel.shard_size, for a size that does not divide data_parallel."
    )


class StrategyFileOptions(distcore.Options):
    load_file: str | None = Field(None, description="A file to read the parameters' layouts from.")
    save_file: str | None = Field(None, description="A file to write the parameters' layouts to.")
    only_trainable_params: Switch | None = Field(None, description="Leave frozen parameters out of those files.")


class ContextOptions(distcore.Options):
    """Keywords of ``set_auto_parallel_context``, under MindSpore's own names. None leaves the default."""

    search_mode: Annotated[SearchMode, _Lowercase] | None = Field(
        None, description="How auto_parallel finds layouts. The default is sharding_propagation."
    )
    gradients_mean: Switch | None = Field(
        None, description="Average the ranks' gradients instead of adding them. The default is true in data parallel."
    )
    full_batch: Switch | None = Field(
        None, description="Every rank reads the whole global batch. The default is true in the sharded modes."
    )
    dataset_strategy: (
        Annotated[Literal["full_batch", "data_parallel"], _Lowercase]
        | Annotated[tuple[Annotated[tuple[Positive, ...], Field(min_length=1)], ...], Field(min_length=1)]
        | None
    ) = Field(None, description="For each input, the number of parts along each dimension, such as [[2, 1], [2]].")
    pipeline_config: PipelineOptions | None = Field(None, description="The pipeline's schedule.")
    pipeline_result_broadcast: Switch | None = Field(None, description="Send the last stage's output to every stage.")
    parallel_optimizer_config: OptimizerShardOptions | None = Field(None, description="Details of optimizer sharding.")
    strategy_ckpt_config: StrategyFileOptions | None = Field(None, description="Files of the parameters' layouts.")
    enable_alltoall: Switch | None = Field(None, description="Let redistribution use AlltoAll.")
    loss_repeated_mean: Switch | None = Field(None, description="Average the loss over ranks that repeat it.")
    gradient_fp32_sync: Switch | None = Field(None, description="Reduce half-precision gradients in fp32.")
    force_fp32_communication: Switch | None = Field(None, description="Run every reduction in fp32.")
    parameter_broadcast: Switch | None = Field(
        None, description="Have Model.train copy rank 0's weights to the rest, as engine() and prepare() do."
    )


class MindSporeOptions(ContextOptions):
    mode: Annotated[Literal["graph", "pynative"], _Lowercase] | None = Field(
        None, description="The execution mode that setup() selects. By default the process keeps its own."
    )
    manual_parallel: Switch = Field(
        False, description="With stand_alone: the model's own layers split the work and communicate."
    )
    allow_repeats: Switch = Field(True, description="Accept more devices than the degrees use, with a warning.")

"""The ``paddle`` section of a config."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

import distcore


def _names(value: object) -> object:
    if isinstance(value, str):
        raise ValueError(f"expected a list of names, such as [{value[:60]}]; Paddle would split this text into letters")
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list of names")
    # PaddleRec's slots are named by number, which YAML reads as integers.
    return [str(name) if type(name) is int else name for name in value]


Integer = Annotated[int, BeforeValidator(distcore.as_integer)]
Count = Annotated[int, Field(ge=1, le=10_000), BeforeValidator(distcore.as_integer)]
Boolean = Annotated[bool, BeforeValidator(distcore.as_boolean)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]


class FsClient(distcore.Options):
    """The HDFS or AFS client that servers save and load through."""

    uri: str | None = Field(None, description="The file system, such as hdfs://namenode:9000.")
    user: str = Field("", description="The account on that file system.")
    passwd: distcore.Secret | None = Field(None, description="Its password; write ${env:NAME} to keep it out of files.")
    hadoop_bin: str = Field("hadoop", description="The hadoop program.")


class PaddleOptions(distcore.Options):
    """The settings of the parameter-server modes, under PaddleRec's names."""

    servers: Count | None = Field(None, description="Parameter servers in the whole job; default: one on each node.")
    heter_workers: Count | None = Field(
        None,
        description="In heter mode, processes in the whole job that run the dense layers; default: one on each node.",
    )
    geo_step: Integer | None = Field(None, description="In geo mode, local steps between exchanges with the servers.")
    adam_d2sum: Boolean = Field(True, description="Whether servers apply Adam to dense weights by Paddle's d2sum rule.")
    dump_fields_path: str = Field("", description="The folder for dumped fields and parameters.")
    dump_fields: Names = Field((), description="Variables to dump for each sample, when training from a Dataset.")
    dump_param: Names = Field((), description="Parameters to dump, when training from a Dataset.")
    stat_var_names: Names = Field((), description="Variables that hold statistics, such as those of an AUC.")
    local_sparse: Names = Field((), description="Embeddings that each trainer keeps a copy of.")
    remote_sparse: Names = Field((), description="Embeddings that only the servers hold, beside local_sparse.")
    fs_client: FsClient | None = Field(None, description="The remote file system: uri, user, passwd and hadoop_bin.")
    table_parameters: dict[str, Any] | None = Field(
        None, description="For each embedding's name, the settings of its table on the servers."
    )


PaddlePlan = distcore.Plan[PaddleOptions]

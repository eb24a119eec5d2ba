"""Runs a source's rows through a backend, so that nothing finished is lost or done twice."""

from vlm.batch.rows import Backend, Source
from vlm.batch.summary import BatchSummary


def run_job(
    source: Source,
    backend: Backend,
    *,
    seed: int = 0,
    retry_failed: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> BatchSummary:
    """Answer the rows that have no result yet, then have the source write its output. Blocks, in any thread.

    The in-process backend is `vlm.batch.local.LocalBackend(model, **engine_options)`.
    """
    raise NotImplementedError
